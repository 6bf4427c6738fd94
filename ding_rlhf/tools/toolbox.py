"""The set of tools that a model may call: Python functions, and the tools of MCP servers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from ding_rlhf import defaults
from ding_rlhf.errors import InputError, describe, suggestion
from ding_rlhf.extras import require_extra
from ding_rlhf.processes.threads import UserCodeError, UserCodeRunner, submit
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.tools.calls import Tool, ToolCall, ToolResult, error_result, timeout_result
from ding_rlhf.tools.mcp_config import read_servers, unused_variables
from ding_rlhf.user_code import load_object, name_of

if TYPE_CHECKING:
    from ding_rlhf.tools.mcp_client import ServerClient

log = logging.getLogger(__name__)


class Toolbox:
    """Offers tools to a model, and runs its calls.

    Args:
        functions: Typed functions, plain or async, or "file.py:name" of each.
        mcp: An `mcpServers` config, or a file of one. The servers start on first use, and again after `close`.
        timeout: The seconds that a call may take.
        start_timeout: The seconds that a server may take to start.
        variables: Values for `${NAME}` in `mcp`, which come before the environment's.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any] | str] = (),
        mcp: Any = None,
        *,
        timeout: float = defaults.ENV_TIMEOUT,
        start_timeout: float = defaults.MCP_START_TIMEOUT,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._functions = [function_tool(function) for function in functions]
        self._servers = [] if mcp is None else read_servers(mcp, variables)
        if not self._functions and not self._servers:
            raise InputError("A toolbox needs a function or an MCP server.")
        if unused := unused_variables(mcp, variables or {}):  # a misspelt one would leave the real one at its default
            raise InputError(f"A value is given for '{unused[0]}', but no server has ${{{unused[0]}}} in its entry.")
        if self._servers:
            require_extra("mcp", "An MCP server")
        self.timeout, self._start_timeout = timeout, start_timeout
        self._offered = _by_name(self._functions)
        self._aliases: dict[str, Tool] = {}
        self._clients: list[ServerClient] = []
        self._has_listed = not self._servers
        weakref.finalize(self, _close_all, self._clients)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools, in the form that chat templates take. The first use starts the servers, to list theirs."""
        if not self._has_listed:
            self.open()
        return [tool.schema for tool in self._offered.values()]

    def open(self) -> None:
        """Start the servers. Raise InputError for one that does not start, or ResourceError if its URL is down."""
        if self._clients or not self._servers:
            return
        from ding_rlhf.tools.mcp_client import ServerClient  # late: the SDK is optional

        clients = [ServerClient(server, self._start_timeout) for server in self._servers]

        async def start() -> list[list[Tool]]:
            return await asyncio.gather(*(client.start() for client in clients))

        self._clients += clients
        try:
            self._name_tools(submit(start(), "episodes").result())
        except BaseException:
            self.close()
            raise

    def _name_tools(self, listed: list[list[Tool]]) -> None:
        """Name each server's tools: as <server>-<tool> where two share a name, which is always accepted in a call."""
        name_counts = Counter(tool.name for tools in [self._functions, *listed] for tool in tools)
        offered, self._aliases = list(self._functions), {}
        for server, tools in zip(self._servers, listed, strict=True):
            for tool in tools:
                prefixed = dataclasses.replace(tool, name=f"{server.name}-{tool.name}")
                is_unique = name_counts[tool.name] == 1
                self._aliases[prefixed.name] = tool
                if is_unique:
                    self._aliases[tool.name] = tool
                offered.append(tool if is_unique and not server.is_prefixed else prefixed)
        self._offered = _by_name(offered)
        if not self._has_listed:
            log.info("The model's tools are: %s.", ", ".join(self._offered))
        self._has_listed = True

    def close(self) -> None:
        """Stop the servers."""
        _close_all(self._clients)

    def call(self, name: str, /, **arguments: Any) -> ToolResult:
        """Call a tool and return what the model would be shown. It is for trying a tool out."""
        self.open()
        return submit(self.run(ToolCall(name, arguments)), "episodes").result()

    async def run(self, call: ToolCall) -> ToolResult:
        """Run a model's call, and return any fault as its result. Await it on the episode loop, after `open`."""
        if call.malformed:
            return error_result("malformed", f"the tool call is malformed: {call.malformed}.")
        tool = self._offered.get(call.name) or self._aliases.get(call.name)
        if tool is None:
            name = call.name[:80]
            return error_result("unknown", f"there is no tool named '{name}'. {suggestion(name, self._offered)}")
        result = await tool.run(call.arguments, self.timeout)
        # An error's text may quote a key, and what the model is told is stored with its episode.
        return ToolResult(hide_secrets(result.text), result.fault) if result.fault else result


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise InputError(f"Two tools are named '{name}'.")
    return {tool.name: tool for tool in tools}


def _close_all(clients: list[ServerClient]) -> None:
    closing = [submit(client.close(), "episodes") for client in clients]
    clients.clear()
    if not threading.current_thread().daemon:  # the garbage collector may call this from the episode loop itself
        for future in closing:
            future.result()


class _WithoutTitles(GenerateJsonSchema):
    """Leaves titles out of a schema: each only repeats a name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def function_tool(given: Callable[..., Any] | str) -> Tool:
    """Return a function, or "file.py:name" of one, as a tool.

    The model is shown its name, docstring and parameter types. Arguments are checked against the types and converted
    to them, and a result that is not text becomes JSON.
    """
    function = load_object(given) if isinstance(given, str) else given
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"A tool must be a function, or 'file.py:name' of one, but is {given!r:.80}.")
    name = name_of(function)
    try:
        model = _arguments_model(function)
        parameters = model.model_json_schema(schema_generator=_WithoutTitles)
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        raise InputError(f"The parameters of the tool '{name}' cannot be given as JSON ({describe(error)}).") from error

    async def run(arguments: dict[str, Any], timeout: float) -> ToolResult:
        # Validation and serialisation can run the user's code too, so they are under the same time limit.
        with contextlib.closing(UserCodeRunner(timeout)) as runner:
            try:
                checked = await runner.call(lambda: _validate(model, arguments))
                if isinstance(checked, str):
                    return error_result("malformed", f"bad arguments for {name}: {checked}.")
                result = await runner.call(functools.partial(function, **checked))
                if not isinstance(result, str):
                    result = await runner.call(functools.partial(_to_json, result))
                return ToolResult(result)
            except UserCodeError as error:
                return error_result("error", str(error))
            except TimeoutError:
                return timeout_result(timeout)

    documented = function.func if isinstance(function, functools.partial) else function
    schema = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
    return Tool(name, inspect.getdoc(documented) or "", schema, run)


def _arguments_model(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    """Return a pydantic model of the function's parameters, less those that a partial has fixed."""
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"'{parameter}' cannot be passed by its name")
        if name not in fixed:
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, since a name such as `schema` or `copy` is one of pydantic's own.
            fields[f"of_{name}"] = annotation, pydantic.Field(default, alias=name)
    return pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def _validate(model: type[pydantic.BaseModel], arguments: dict[str, Any]) -> dict[str, Any] | str:
    """Return the arguments in their declared types, or a text that says what is wrong with them."""
    try:
        return {name.removeprefix("of_"): value for name, value in model.model_validate(arguments)}
    except pydantic.ValidationError as error:
        return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])


def _to_json(result: Any) -> str:
    return pydantic_core.to_json(result, fallback=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)).decode()
