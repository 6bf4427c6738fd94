"""The two forms of a prompt, plain text and a list of chat messages, and their checks.

Checkpoints pickle `Rendered` and `WithTools` by this module's path, so they must stay here.
"""

import bisect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ding_rlhf.errors import InputError

Messages = list[dict[str, Any]]  # each has "role" and "content", and maybe "tool_calls", as chat templates expect
_HUMAN = re.compile(r"\s*Human:")


class Rendered(str):
    """Text that the model continues as it stands: no chat template or system prompt is put around it."""

    __slots__ = ()


class WithTools(Messages):
    """A list of messages whose `tools` are the JSON schemas that the chat template is to offer with them."""

    def __init__(self, messages: Iterable[dict[str, Any]], tools: list[Any]) -> None:
        super().__init__(messages)
        self.tools = tools

    def __reduce__(self) -> tuple[Any, ...]:
        return WithTools, (list(self), self.tools)  # the form that torch's safe loader takes


def said(role: str, content: str) -> dict[str, Any]:
    """Return a chat message."""
    return {"role": role, "content": content}


def as_messages(prompt: str | Messages) -> Messages:
    """Return a prompt as messages. Plain text becomes one message from the user."""
    return [said("user", prompt)] if isinstance(prompt, str) else prompt


def carry_tools(messages: Messages, source: str | Messages) -> Messages:
    """Return `messages` with the tools of `source`, if it has any. Slicing or joining lists would lose them."""
    return WithTools(messages, source.tools) if isinstance(source, WithTools) else messages


def is_transcript(text: object) -> bool:
    """Return whether this is a conversation written out as text, in hh-rlhf's "Human: ... Assistant: ..." form."""
    return isinstance(text, str) and _HUMAN.match(text) is not None


def common_prefix_length(*sequences: Sequence[Any]) -> int:
    """Return the length of the longest prefix that all these texts, lists of ids or conversations share."""
    first, *others = sequences
    lengths = range(1, min(map(len, sequences)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: any(other[:length] != first[:length] for other in others))


def check_prompt(value: Any, what: str) -> str | Messages:
    """Return `value` if it is non-empty text or messages that a tokenizer can take. Errors call it `what`."""
    if not isinstance(value, str | list):
        raise InputError(f"{what} must be text or a list of messages, but is {describe_value(value)}.")
    if not value:
        raise InputError(f"{what} is empty.")
    texts = [value] if isinstance(value, str) else [_content(m, f"{what}, message {n}") for n, m in enumerate(value, 1)]
    check_text("".join(texts), what)
    return value


def check_text(value: Any, what: str) -> str:
    """Return `value` if it is a string that a tokenizer can take. Errors call it `what`."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, but is {describe_value(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} holds half of a surrogate pair, which is not text.") from error
    return value


def _content(message: Any, what: str) -> str:
    """Check a message, and return its text."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{what} must be an object with 'role' and 'content'.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    if not isinstance(content, str):
        raise InputError(f"{what} must have text as its 'content', but has {describe_value(content)}.")
    return content


def describe_value(value: Any) -> str:
    """Return a value's type and the start of its repr, for an error message."""
    return "null" if value is None else f"{type(value).__name__} {value!r:.60}"
