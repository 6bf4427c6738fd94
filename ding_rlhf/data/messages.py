"""The two forms of a prompt, text and messages, and their checks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ding_rlhf.errors import InputError

Messages = list[dict[str, Any]]


class Rendered(str):
    """Text that is continued as it stands: no template or system prompt is put around it."""

    __slots__ = ()


class WithTools(Messages):
    """Messages, and the schemas of the tools that the chat template is to offer with them."""

    def __init__(self, messages: Iterable[dict[str, Any]], tools: list[Any]) -> None:
        super().__init__(messages)
        self.tools = tools

    def __reduce__(self) -> tuple[Any, ...]:
        return WithTools, (list(self), self.tools)  # the form that torch's safe loader takes


def carry_tools(messages: Messages, source: str | Messages) -> Messages:
    return WithTools(messages, source.tools) if isinstance(source, WithTools) else messages


def as_messages(prompt: str | Messages) -> Messages:
    return [said("user", prompt)] if isinstance(prompt, str) else prompt


def said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def check_prompt(value: Any, what: str) -> str | Messages:
    """`value`, if it is text or a list of messages that a tokenizer can take."""
    if not isinstance(value, str | list):
        raise InputError(f"{what} must be text or a list of messages, but is {describe_value(value)}.")
    if not value:
        raise InputError(f"{what} is empty.")
    texts = [value] if isinstance(value, str) else [_content(m, f"{what}, message {n}") for n, m in enumerate(value, 1)]
    check_text("".join(texts), what)
    return value


def check_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, but is {describe_value(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} holds half of a surrogate pair, which is not text.") from error
    return value


def _content(message: Any, what: str) -> str:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{what} must be an object with 'role' and 'content'.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    if not isinstance(content, str):
        raise InputError(f"{what} must have text as its 'content', but has {describe_value(content)}.")
    return content


def describe_value(value: Any) -> str:
    return "null" if value is None else f"{type(value).__name__} {value!r:.60}"
