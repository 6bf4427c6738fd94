"""Messages that call tools and return their results, and how to write them as text for templates without tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ding_rlhf.data.messages import Messages, said

HOW_TO_CALL = {  # what the model is told, by the format of the calls
    "hermes": 'To call one, write:\n<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>',
    "llama3": 'To call one, answer only with {"name": <its name>, "parameters": <a JSON object>}',
}
# A made-up tool. Whether a template's output contains its name, or its result, shows what the template supports.
PROBE_NAME, PROBE_RESULT = "probe_5831902746", "6194027385"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_FUNCTION = {"name": PROBE_NAME, "description": "A probe.", "parameters": _PARAMETERS}
PROBE_TOOL = {"type": "function", "function": _FUNCTION}


def call_id(number: int) -> str:
    """Return the id of a turn's call, counted from 0."""
    return f"call{number:05d}"  # Mistral's template takes nine letters or digits


def calling(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return an assistant's message that calls one tool."""
    call = {"id": call_id(0), "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    return {**said("assistant", ""), "tool_calls": [call]}


def answering(name: str, text: str, number: int = 0) -> dict[str, Any]:
    """Return a tool's message, with the result of the last turn's call `number`."""
    return {**said("tool", text), "name": name, "tool_call_id": call_id(number)}


def with_tool_list(messages: Messages, tools: Sequence[Any], how_to_call: str, takes_system: bool) -> Messages:
    """Return the messages with the tools listed in the system message, or in the first if the template takes none."""
    schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = "\n".join(["You can use these tools:", *schemas, how_to_call]).strip()
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    if takes_system:
        return [said("system", text), *messages]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def with_calls_as_text(messages: Messages) -> Messages:
    """Return the messages with their `tool_calls` written into their content, in the Hermes format."""
    return [_calls_as_text(message) if message.get("tool_calls") else message for message in messages]


def _calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    parts = [message["content"]] if message.get("content") else []
    for call in message["tool_calls"]:
        function = call.get("function") or call
        name, arguments = json.dumps(function.get("name")), function.get("arguments") or {}
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {written}}}\n</tool_call>')
    return said(message["role"], "\n".join(parts))


def with_results_as_user(messages: Messages) -> Messages:
    """Return the messages with each tool result as a user's message, in the Hermes format.

    Consecutive results share one message, since some templates insist that user and assistant alternate.
    """
    changed: Messages = []
    for place, message in enumerate(messages):
        if message["role"] == "tool":
            earlier = f"{changed.pop()['content']}\n" if place and messages[place - 1]["role"] == "tool" else ""
            message = said("user", f"{earlier}<tool_response>\n{message['content']}\n</tool_response>")
        changed.append(message)
    return changed
