from __future__ import annotations

import asyncio
import dataclasses
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ding_rlhf import defaults
from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.extras import require_extra
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.tools.calls import Tool, ToolCall, ToolResult, failed
from ding_rlhf.tools.functions import function_tool
from ding_rlhf.tools.mcp_config import read_servers, unused_variables
from ding_rlhf.tools.threads import on_episode_loop

if TYPE_CHECKING:
    from ding_rlhf.tools.mcp_client import ServerClient

log = logging.getLogger(__name__)


class Toolbox:
    """Typed `functions`, and the tools of the servers in `mcp`, which is an `mcpServers` config or a file of one.

    Servers start on first use, and again after `close`. A call has `timeout` seconds. `variables` fill `${NAME}` in
    `mcp` before the environment does.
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
        self._timeout, self._start_timeout = timeout, start_timeout
        self._offered = _by_name(self._functions)
        self._aliases: dict[str, Tool] = {}
        self._clients: list[ServerClient] = []
        self._has_listed = not self._servers
        weakref.finalize(self, _close_all, self._clients)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        if not self._has_listed:
            self.open()
        return [tool.schema for tool in self._offered.values()]

    def open(self) -> None:
        """Start the servers. One that does not start is named in an InputError, or a ResourceError if it is down."""
        if self._clients or not self._servers:
            return
        from ding_rlhf.tools.mcp_client import ServerClient

        clients = [ServerClient(server, self._start_timeout) for server in self._servers]

        async def start() -> list[list[Tool]]:
            return await asyncio.gather(*(client.start() for client in clients))

        self._clients += clients
        try:
            self._offer(on_episode_loop(start()).result())
        except BaseException:
            self.close()
            raise

    def _offer(self, listed: list[list[Tool]]) -> None:
        uses = Counter(tool.name for tools in [self._functions, *listed] for tool in tools)
        offered, self._aliases = list(self._functions), {}
        for server, tools in zip(self._servers, listed, strict=True):
            for tool in tools:
                long_name, is_unique = f"{server.name}-{tool.name}", uses[tool.name] == 1
                self._aliases |= dict.fromkeys([long_name, *[tool.name] * is_unique], tool)
                offered.append(
                    tool if is_unique and not server.is_prefixed else dataclasses.replace(tool, name=long_name)
                )
        self._offered = _by_name(offered)
        if not self._has_listed:
            log.info("The model's tools are: %s.", ", ".join(self._offered))
        self._has_listed = True

    def close(self) -> None:
        _close_all(self._clients)

    def call(self, name: str, /, **arguments: Any) -> ToolResult:
        """What the model would be told. For trying a tool out."""
        self.open()
        return on_episode_loop(self.run(ToolCall(name, arguments))).result()

    async def run(self, call: ToolCall) -> ToolResult:
        """On the background loop, with the servers open. Whatever goes wrong is in the result."""
        if call.malformed:
            return failed("malformed", f"the tool call is malformed: {call.malformed}.")
        if (tool := self._offered.get(call.name) or self._aliases.get(call.name)) is None:
            name = call.name[:80]
            return failed("unknown", f"there is no tool named '{name}'. {suggestion(name, self._offered)}")
        result = await tool.run(call.arguments, self._timeout)
        # An error's text may quote a key, and what the model is told is stored with its episode.
        return ToolResult(hide_secrets(result.text), result.fault) if result.fault else result


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise InputError(f"Two tools are named '{name}'.")
    return {tool.name: tool for tool in tools}


def _close_all(clients: list[ServerClient]) -> None:
    closing = [on_episode_loop(client.close()) for client in clients]
    clients.clear()
    if not threading.current_thread().daemon:  # the garbage collector may call this from the background loop itself
        for future in closing:
            future.result()
