"""Conversations in their several spellings, as messages with `role` and `content`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ding_rlhf.data.messages import Messages, check_prompt, check_text, said
from ding_rlhf.data.readers.json_rows import parse_json
from ding_rlhf.data.readers.media import refuse_media_parts
from ding_rlhf.errors import InputError, blaming, suggestion

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}


def text_or_turns(value: Any, what: str) -> str | Messages:
    """Text, which may be empty, or messages. A list of bare texts starts with the user and alternates."""
    if isinstance(value, str):
        return check_text(value, what)
    turns = [value] if isinstance(value, Mapping) else list(value) if isinstance(value, tuple) else value
    if isinstance(turns, list) and all(isinstance(turn, str) for turn in turns):
        turns = [said("assistant" if place % 2 else "user", turn) for place, turn in enumerate(turns)]
    elif isinstance(turns, list):
        turns = [_message(turn, f"{what}, message {number}") for number, turn in enumerate(turns, 1)]
    return check_prompt(turns, what)


def _message(turn: Any, what: str) -> Any:
    if not isinstance(turn, Mapping):
        return turn
    refuse_media_parts(turn, what)
    if "from" in turn and "role" not in turn:
        return _from_sharegpt(turn, what)
    # Parquet gives every message the keys of all, as None.
    message = {key: value for key, value in turn.items() if value is not None or key == "content"}
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role.strip().lower(), role)
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _from_sharegpt(turn: Mapping[str, Any], what: str) -> dict[str, Any]:
    speaker, text = str(turn["from"]).strip().lower(), check_text(turn.get("value"), f"{what}: 'value'")
    if speaker in _ROLES:
        return said(_ROLES[speaker], text)
    if speaker != "function_call":
        raise InputError(f"{what} is from {speaker!r:.60}. {suggestion(speaker, [*_ROLES, 'function_call'])}")
    with blaming(f"{what}, a function call"):
        calls = parse_json(text)
    calls = calls if isinstance(calls, list) else [calls]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"{what}: a function call must be an object with 'name' and 'arguments'.")
    return {**said("assistant", ""), "tool_calls": [{"type": "function", "function": call} for call in calls]}
