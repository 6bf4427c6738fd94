"""Tools, calls and results written into the messages' own text, for chat templates that have no place for them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ding_rlhf.data.messages import Messages, said

HOW_TO_CALL = {
    "hermes": 'To call one, write:\n<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>',
    "llama3": 'To call one, answer only with {"name": <its name>, "parameters": <a JSON object>}',
}
PROBE_NAME, PROBE_RESULT = "probe_5831902746", "6194027385"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "x"}},
            "required": ["x"],
        },
    },
}


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's template takes nine letters or digits


def calling(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An assistant's turn that is one call."""
    call = {"id": call_id(0), "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    return {**said("assistant", ""), "tool_calls": [call]}


def answering(name: str, text: str, number: int = 0) -> dict[str, Any]:
    """A tool's turn."""
    return {**said("tool", text), "name": name, "tool_call_id": call_id(number)}


def with_tool_list(messages: Messages, tools: Sequence[Any], how_to_call: str, takes_system: bool) -> Messages:
    listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = "\n".join(["You can use these tools:", *listed, how_to_call]).strip()
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return (
        [said("system", text), *messages]
        if takes_system
        else [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]
    )


def with_calls_as_text(messages: Messages) -> Messages:
    """In Hermes' form."""
    return [_calls_as_text(message) if message.get("tool_calls") else message for message in messages]


def _calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    parts = [message["content"]] if message.get("content") else []
    for call in message["tool_calls"]:
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        parts.append(
            f'<tool_call>\n{{"name": {json.dumps(function.get("name"))}, "arguments": {written}}}\n</tool_call>'
        )
    return said(message["role"], "\n".join(parts))


def with_results_as_user(messages: Messages) -> Messages:
    """Results in a row share one turn, since some templates insist that user and assistant alternate."""
    changed: Messages = []
    for place, message in enumerate(messages):
        if message["role"] != "tool":
            changed.append(message)
            continue
        earlier = f"{changed.pop()['content']}\n" if place and messages[place - 1]["role"] == "tool" else ""
        changed.append(said("user", f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"))
    return changed
