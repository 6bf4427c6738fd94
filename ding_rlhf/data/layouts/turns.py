"""Reading the conversation in a cell, in any of its usual spellings, and finding the prompt that answers share."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.messages import (
    Messages,
    Rendered,
    check_prompt,
    check_text,
    common_prefix_length,
    is_transcript,
    said,
)
from ding_rlhf.data.readers.json_text import parse_json
from ding_rlhf.data.readers.media import refuse_media_parts
from ding_rlhf.errors import InputError, blaming, suggestion

Turns = str | Messages

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ASSISTANT = "\n\nAssistant:"
_UNSPACED_SCRIPTS = 0x2E80  # from this code point on, scripts have no spaces, and a character counts as a word


def read_turns(row: Cells, column: str) -> Turns:
    """Return a cell as text, which may be empty, or as messages. A list of strings alternates, the user first."""
    value, what = row[column], f"'{column}'"
    if row.only_text and _MESSAGES_AS_TEXT.match(value):
        value = row.parse(column)
    if isinstance(value, str):
        return check_text(value, what)
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, list | tuple) and all(isinstance(turn, str) for turn in value):
        value = [said("assistant" if place % 2 else "user", turn) for place, turn in enumerate(value)]
    elif isinstance(value, list | tuple):
        value = [_normalise_message(turn, f"{what}, message {number}") for number, turn in enumerate(value, 1)]
    return check_prompt(value, what)


def _normalise_message(turn: Any, what: str) -> Any:
    """Return a message with a standard `role`, and text as its `content`. `check_prompt` refuses what is left."""
    if not isinstance(turn, Mapping):
        return turn
    refuse_media_parts(turn, what)
    if "from" in turn and "role" not in turn:
        return _from_sharegpt(turn, what)
    # Parquet gives every message the keys of all, as None.
    message = {key: value for key, value in turn.items() if value is not None or key == "content"}
    role, parts = message.get("role"), message.get("content")
    if isinstance(role, str):
        message["role"] = _ROLES.get(role.strip().lower(), role)
    if isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _from_sharegpt(turn: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Convert ShareGPT's {"from": ..., "value": ...} to a message."""
    speaker, text = str(turn["from"]).strip().lower(), check_text(turn.get("value"), f"{what}: 'value'")
    if speaker in _ROLES:
        return said(_ROLES[speaker], text)
    if speaker != "function_call":
        raise InputError(f"{what} is from {speaker!r:.60}. {suggestion(speaker, [*_ROLES, 'function_call'])}")
    with blaming(f"{what}, a function call"):
        parsed = parse_json(text)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f"{what}: a function call must be an object with 'name' and 'arguments'.")
    return {**said("assistant", ""), "tool_calls": [{"type": "function", "function": call} for call in calls]}


def split_texts(texts: Sequence[str]) -> tuple[str, list[Turns]]:
    """Return the prompt that the texts share, and the rest of each.

    A transcript is cut after its last shared "Assistant:". Other text is cut between words, before the space.
    """
    shared = texts[0][: common_prefix_length(*texts)]
    if is_transcript(shared) and _ASSISTANT in shared:
        end = shared.rindex(_ASSISTANT) + len(_ASSISTANT)
    else:
        end = min(len(shared), *(max(len(text.rstrip()) - 1, 0) for text in texts))  # every text keeps an answer
        if any(_is_in_word(text[end : end + 1]) for text in texts):
            while end and _is_in_word(shared[end - 1]):
                end -= 1
        end = len(shared[:end].rstrip())
    return Rendered(shared[:end]), [text[end:] for text in texts]


def _is_in_word(character: str) -> bool:
    return character.isalnum() and ord(character) < _UNSPACED_SCRIPTS


def split_conversations(conversations: Sequence[Messages]) -> tuple[Turns, list[Turns]]:
    """Return the turns that the conversations share, or "" for none, and the rest of each: at least its last turn."""
    end = common_prefix_length(*(turns[:-1] for turns in conversations))
    return conversations[0][:end] or "", [turns[end:] for turns in conversations]
