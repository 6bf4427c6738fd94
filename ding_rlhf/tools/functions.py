"""A typed Python function as a tool."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from ding_rlhf.errors import InputError, describe
from ding_rlhf.tools.calls import Tool, ToolResult, failed, timed_out
from ding_rlhf.tools.threads import UserCodeError, UserCodeRunner
from ding_rlhf.user_code import load_object, name_of


class _WithoutTitles(GenerateJsonSchema):
    """A title repeats the name, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def function_tool(given: Callable[..., Any] | str) -> Tool:
    """The model is shown the function's name, docstring and parameter types, and its arguments are held to those."""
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
        with contextlib.closing(UserCodeRunner()) as caller:
            try:
                checked = await caller.call(lambda: _checked(model, arguments), timeout)
                if isinstance(checked, str):
                    return failed("malformed", f"bad arguments for {name}: {checked}.")
                result = await caller.call(functools.partial(function, **checked), timeout)
                return ToolResult(
                    result if isinstance(result, str) else await caller.call(lambda: _json(result), timeout)
                )
            except UserCodeError as error:
                return failed("error", str(error))
            except TimeoutError:
                return timed_out(timeout)

    described = function.func if isinstance(function, functools.partial) else function
    shown = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
    return Tool(name, inspect.getdoc(described) or "", shown, run)


def _arguments_model(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"'{parameter}' cannot be passed by its name")
        if name not in fixed:
            kind = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, since a name such as `schema` or `copy` is one of pydantic's own.
            fields[f"of_{name}"] = kind, pydantic.Field(default, alias=name)
    return pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def _checked(model: type[pydantic.BaseModel], arguments: dict[str, Any]) -> dict[str, Any] | str:
    """The arguments in their declared types, or what is wrong with them."""
    try:
        return {name.removeprefix("of_"): value for name, value in model.model_validate(arguments)}
    except pydantic.ValidationError as error:
        return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])


def _json(result: Any) -> str:
    return pydantic_core.to_json(result, fallback=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)).decode()
