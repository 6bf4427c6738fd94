"""Tool calls: their types, and the parsers that read them from a model's turn. A turn with none is the final answer."""

import ast
import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ding_rlhf.data.readers.table import check_limits
from ding_rlhf.errors import InputError, describe, suggestion
from ding_rlhf.user_code import load_object

Fault = Literal["malformed", "unknown", "error", "timeout", "server_lost"]

_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_HERMES_MARK = re.compile(r"<think>.*?(?:</think>|\Z)|</think>|<tool_call>\s*", re.DOTALL)
_HERMES_END = re.compile(r"\s*(?:</tool_call>|\Z)")  # a stop token may come in the closing tag's place
_NAMED_FUNCTION = re.compile(r"<function=([^>\s]+)>\s*")
_BUILT_IN_CALL = re.compile(r"(\w+)\.call\(")
_BEFORE_NEXT_CALL = re.compile(r"[\s;]*+(?=\{)")


@dataclass(frozen=True)
class ToolCall:
    """One call that a parser has read from the model's text.

    Attributes:
        name: The tool's name, as the model wrote it. It is empty if the call is malformed.
        arguments: The arguments by name, as JSON values. They are not yet checked against the tool's types.
        malformed: None, or why the text is no valid call. The model is told this, and no tool runs.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    malformed: str | None = None


@dataclass(frozen=True)
class ToolResult:
    """What came of a call. A fault never ends the episode: the model is told of it, and continues.

    Attributes:
        text: What the model is shown: the tool's output, or an error message.
        fault: None on success. Otherwise what went wrong, which is counted under `env/tool_faults/`:
            "malformed" (the call cannot be read, or its arguments do not fit), "unknown" (no tool has that name),
            "error" (the tool raised, or its server refused), "timeout", or "server_lost" (the server died or is down).
    """

    text: str
    fault: Fault | None = None


@dataclass(frozen=True)
class Tool:
    """A Python function or one of an MCP server's tools, in one form.

    Attributes:
        name: The name that the model calls it by.
        description: What the model is told that it does.
        parameters: The JSON schema of its arguments.
        run: Takes the arguments and a timeout in seconds. It returns every fault as a result, and never raises.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    run: Callable[[dict[str, Any], float], Awaitable[ToolResult]]

    @property
    def schema(self) -> dict[str, Any]:
        """The tool in the form that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def error_result(fault: Fault, cause: str) -> ToolResult:
    return ToolResult(f"Error: {cause}", fault)


def timeout_result(seconds: float) -> ToolResult:
    return error_result("timeout", f"the tool did not answer within {seconds:g} s.")


# Takes a turn's text, and returns its calls, as `ToolCall`s or as dicts with "name" and "arguments".
Parser = Callable[[str], Sequence[ToolCall | Mapping[str, Any]] | None]


def parse_hermes(text: str) -> list[ToolCall]:
    """Read Hermes' and Qwen's `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, outside any `<think>`."""
    calls: list[ToolCall] = []
    position = 0
    while mark := _HERMES_MARK.search(text, position):
        position = mark.end()
        if mark[0] == "</think>":  # the prompt opened the <think>, so all before was reasoning
            calls.clear()
        elif mark[0].startswith("<tool_call>"):
            call, end = _json_call(text, position)
            if closing := _HERMES_END.match(text, end):
                position = closing.end()
            elif not call.malformed:
                call, position = _malformed("</tool_call> must follow the JSON object"), end
            calls.append(call)
    return calls


def parse_llama3(text: str) -> list[ToolCall]:
    """Read Llama 3's `{"name": ..., "parameters": {...}}`, `<function=name>{...}` or `name.call(key=...)`."""
    _, tag, tagged = text.partition("<|python_tag|>")
    text = (tagged if tag else text).strip()
    if tag and (built_in := _BUILT_IN_CALL.match(text)):
        return [_python_call(built_in[1], text)]
    has_call_keys = re.search(r'"name"\s*:', text) and re.search(r'"(parameters|arguments)"\s*:', text)
    is_json_call = text.startswith("{") and has_call_keys
    if not is_json_call:
        named = [_json_call(text, mark.end(), name=mark[1])[0] for mark in _NAMED_FUNCTION.finditer(text)]
        if named or not tag:
            return named
    calls, position = [], 0
    while True:  # JSON objects, with spaces or semicolons between them
        call, end = _json_call(text, position)
        calls.append(call)
        separator = _BEFORE_NEXT_CALL.match(text, end)
        if call.malformed or separator is None:
            return calls
        position = separator.end()


PARSERS: dict[str, Callable[[str], list[ToolCall]]] = {"hermes": parse_hermes, "llama3": parse_llama3}


def resolve_parser(given: Parser | str) -> Parser | None:
    """Return the parser that is given as a function, a name in `PARSERS` or "file.py:name". Return None for "auto"."""
    if given == "auto":
        return None
    parser: Any = given
    if isinstance(given, str):
        if ":" not in given and given not in PARSERS:
            raise InputError(f"There is no parser '{given}'. {suggestion(given, ['auto', *PARSERS])}")
        parser = PARSERS.get(given) or load_object(given)
    if not callable(parser):
        raise InputError(f"A parser must be a function of the model's text, but is {given!r:.80}.")
    return parser


def read_calls(parser: Parser, text: str) -> list[ToolCall]:
    """Run a parser, and return its calls, checked. If it raises, the turn counts as one malformed call."""
    try:
        found = parser(text) or []
    except Exception as error:  # a model can write anything, so no parser's failure may end the run
        return [_malformed(describe(error))]
    if not isinstance(found, list | tuple) or not all(isinstance(call, ToolCall | Mapping) for call in found):
        raise InputError(
            f"A tool-call parser must return a list of ToolCall, or of dicts with 'name' and 'arguments', but returned "
            f"{found!r:.80}."
        )
    return list(map(_as_call, found))


def _json_call(text: str, start: int, name: str | None = None) -> tuple[ToolCall, int]:
    """Return the call that begins at `start`, and where it ends. Given a `name`, the JSON is only the arguments."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too large").removesuffix(" at").removesuffix(" starting")
        return _malformed(f"it is not valid JSON ({cause})"), start
    return _as_call(value if name is None else {"name": name, "arguments": value}), end


def _python_call(name: str, text: str) -> ToolCall:
    """Read `name.call(key=constant)`, which is parsed and never run."""
    try:
        call = ast.parse(text, mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return _malformed("its arguments must be named constants")
    return _as_call({"name": name, "arguments": arguments})


def _as_call(value: Any) -> ToolCall:
    """Return a JSON value or a parser's call, checked: it is malformed without a name and an object of arguments."""
    if isinstance(value, ToolCall):
        return value if value.malformed else _as_call(vars(value))
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        return _malformed("it must be a JSON object with a name and arguments")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None and set(value) - {"name", "arguments", "parameters", "type", "id"}:
        return _malformed("its arguments must be under 'arguments'")
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if isinstance(arguments, str):  # JSON inside a string, as OpenAI writes it
            arguments = _DECODER.decode(arguments)
        elif arguments is None:
            arguments = {}
        check_limits(arguments)
        # What cannot be sent would break the connection to a server, and with it the calls of other episodes.
        json.dumps([value["name"], arguments], ensure_ascii=False, allow_nan=False).encode()
        if isinstance(arguments, dict):
            return ToolCall(value["name"], arguments)
    return _malformed("its arguments must be a JSON object")


def _malformed(cause: str) -> ToolCall:
    return ToolCall("", malformed=cause)
