"""The tool calls in a model's turn. A turn without any is its final answer."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ding_rlhf.data.readers.table import check_limits
from ding_rlhf.errors import InputError, describe, suggestion
from ding_rlhf.tools.calls import ToolCall
from ding_rlhf.user_code import load_object

Parser = Callable[[str], Sequence[ToolCall | Mapping[str, Any]] | None]

_DECODER = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_HERMES_MARK = re.compile(r"<think>.*?(?:</think>|\Z)|</think>|<tool_call>\s*", re.DOTALL)
_HERMES_END = re.compile(r"\s*(?:</tool_call>|\Z)")  # a stop token may come in the closing tag's place
_NAMED_FUNCTION = re.compile(r"<function=([^>\s]+)>\s*")
_BUILT_IN_CALL = re.compile(r"(\w+)\.call\(")
_BETWEEN_CALLS = re.compile(r"[\s;]*")


def parse_hermes(text: str) -> list[ToolCall]:
    """Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`. Thinking holds no calls."""
    calls: list[ToolCall] = []
    place = 0
    while mark := _HERMES_MARK.search(text, place):
        place = mark.end()
        if mark[0] == "</think>":  # the prompt opened the thinking
            calls.clear()
        elif mark[0].startswith("<tool_call>"):
            call, end = _json_call(text, place)
            if closing := _HERMES_END.match(text, end):
                place = closing.end()
            elif not call.malformed:
                call, place = _malformed("</tool_call> must follow the JSON object"), end
            calls.append(call)
    return calls


def parse_llama3(text: str) -> list[ToolCall]:
    """Llama 3: a turn of `{"name": ..., "parameters": {...}}`, `<function=name>{...}` or `name.call(key=...)`."""
    _, tag, tagged = text.partition("<|python_tag|>")
    text = (tagged if tag else text).strip()
    if tag and (built_in := _BUILT_IN_CALL.match(text)):
        return [_python_call(built_in[1], text)]
    is_call = text.startswith("{") and all(
        re.search(f'"{key}"\\s*:', text) for key in ("name", "(parameters|arguments)")
    )
    if not is_call and (named := list(_NAMED_FUNCTION.finditer(text))):
        return [_json_call(text, mark.end(), name=mark[1])[0] for mark in named]
    calls: list[ToolCall] = []
    place = 0
    while (tag or is_call) and (not calls or (text.startswith("{", place) and not calls[-1].malformed)):
        call, end = _json_call(text, place)
        calls.append(call)
        place = between.end() if (between := _BETWEEN_CALLS.match(text, end)) else end
    return calls


PARSERS: dict[str, Callable[[str], list[ToolCall]]] = {"hermes": parse_hermes, "llama3": parse_llama3}


def resolve_parser(given: Parser | str) -> Parser | None:
    """From a function, a built-in's name or "file.py:name". None for "auto"."""
    if given == "auto":
        return None
    if isinstance(given, str) and ":" not in given and given not in PARSERS:
        raise InputError(f"There is no parser '{given}'. {suggestion(given, ['auto', *PARSERS])}")
    parser = PARSERS.get(given) or load_object(given) if isinstance(given, str) else given
    if not callable(parser):
        raise InputError(f"A parser must be a function of the model's text, but is {given!r:.80}.")
    return parser


def read_calls(parser: Parser, text: str) -> list[ToolCall]:
    """The calls that any parser finds, checked. One that raises has met a malformed call."""
    try:
        found = parser(text) or []
    except Exception as error:  # a model can write anything, so no parser's failure may end the run
        return [_malformed(describe(error))]
    if not isinstance(found, list | tuple) or not all(isinstance(call, ToolCall | Mapping) for call in found):
        raise InputError(
            f"A tool-call parser must return a list of ToolCall, or of dicts with 'name' and 'arguments', but returned "
            f"{found!r:.80}."
        )
    return [
        c if isinstance(c, ToolCall) and c.malformed else _as_call(c if isinstance(c, Mapping) else vars(c))
        for c in found
    ]


def _json_call(text: str, start: int, name: str | None = None) -> tuple[ToolCall, int]:
    """The call that begins at `start`, and where it ends. Given a `name`, the JSON is the arguments alone."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too large").removesuffix(" at").removesuffix(" starting")
        return _malformed(f"it is not valid JSON ({cause})"), start
    return _as_call(value if name is None else {"name": name, "arguments": value}), end


def _python_call(name: str, text: str) -> ToolCall:
    try:
        call = ast.parse(text, mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return _malformed("its arguments must be named constants")
    return _as_call({"name": name, "arguments": arguments})


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        return _malformed("it must be a JSON object with a name and arguments")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments is None and set(value) - {"name", "arguments", "parameters", "type", "id"}:
        return _malformed("its arguments must be under 'arguments'")
    try:
        arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
        check_limits(arguments)
        # What cannot be sent would break the connection to a server, and with it the calls of other episodes.
        json.dumps([value["name"], arguments], ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        arguments = None
    return (
        ToolCall(value["name"], arguments)
        if isinstance(arguments, dict)
        else _malformed("its arguments must be a JSON object")
    )


def _malformed(cause: str) -> ToolCall:
    return ToolCall("", malformed=cause)
