"""Turns a typed Python function into a tool."""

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
from ding_rlhf.tools.calls import Tool, ToolResult, error_result, timeout_result
from ding_rlhf.tools.threads import UserCodeError, UserCodeRunner
from ding_rlhf.user_code import load_object, name_of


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
        with contextlib.closing(UserCodeRunner()) as runner:
            try:
                checked = await runner.call(lambda: _validate(model, arguments), timeout)
                if isinstance(checked, str):
                    return error_result("malformed", f"bad arguments for {name}: {checked}.")
                result = await runner.call(functools.partial(function, **checked), timeout)
                if not isinstance(result, str):
                    result = await runner.call(functools.partial(_to_json, result), timeout)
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
