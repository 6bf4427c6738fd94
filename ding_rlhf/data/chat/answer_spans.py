"""Where a chat template writes the assistant's turns. They are found by rendering a marker in a turn's place."""

from __future__ import annotations

from typing import Any

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.layouts.pairs import common_prefix_length
from ding_rlhf.data.messages import Messages, carry_tools, said
from ding_rlhf.errors import InputError

_MARKER = "7391842650"  # digits pass through a template's changes of case and its quoting


def _around_marker(chat: ChatFormat, messages: Messages, place: int, **options: Any) -> tuple[str, str]:
    marked = [*messages[:place], said("assistant", f"{_MARKER}{place}{_MARKER}"), *messages[place + 1 :]]
    head, found, tail = chat.render(carry_tools(marked, messages), **options).partition(marked[place]["content"])
    if not found:
        raise InputError("The chat template does not write the assistant's answer, so it cannot be trained.")
    return head, tail


def end_of_turn_token(chat: ChatFormat) -> str | None:
    """None if the template ends a turn with no token of its own."""
    found = chat.control_tokens.search(_around_marker(chat, [said("user", "Hello"), said("assistant", "")], 1)[1])
    return found[0] if found else None


def _span(chat: ChatFormat, text: str, asked: str, around: tuple[str, str], is_closed: bool) -> tuple[int, int]:
    head, tail = around
    start = len(asked) if text.startswith(asked) else common_prefix_length(text, head)
    closing = chat.control_tokens.search(tail) if is_closed else None
    after = tail[closing.end() :] if closing else tail
    return start, max(start, len(text) - common_prefix_length(text[::-1], after[::-1]))


def earlier_answers(chat: ChatFormat, prompt: Messages, first: int) -> list[tuple[int, int]]:
    """The character spans, in the rendered prompt, of the assistant's turns from `first` on."""
    places = [place for place in range(first, len(prompt)) if prompt[place]["role"] == "assistant"]
    if not places:
        return []
    text, is_closed = chat.render(prompt, add_generation_prompt=True), end_of_turn_token(chat) is not None
    spans = []
    for place in places:
        asked = chat.render(carry_tools(prompt[:place], prompt), add_generation_prompt=True)
        around = _around_marker(chat, prompt, place, add_generation_prompt=True)
        spans.append(_span(chat, text, asked, around, is_closed))
    return spans


def last_answer(chat: ChatFormat, prompt: Messages, answer: dict[str, Any]) -> tuple[str, str, bool]:
    """The rendered prompt, what the model is to write after it, and whether that ends with an end-of-turn token."""
    asked = chat.render(prompt, add_generation_prompt=True)
    whole = carry_tools([*prompt, answer], prompt)
    text, (head, tail) = chat.render(whole), _around_marker(chat, whole, len(prompt))
    start, end = _span(chat, text, asked, (head, tail), is_closed=True)
    written, content, closing = text[start:end], answer.get("content") or "", chat.control_tokens.search(tail)
    lost_thinking = "</think>" in content and "</think>" not in text[min(start, len(head)) : end]
    if (lost_thinking or not text.startswith(asked)) and not answer.get("tool_calls"):
        # The template writes a past turn otherwise than it opens a new one. The model continues the opening.
        if asked.rstrip().endswith("<think>"):
            content = content.lstrip().removeprefix("<think>").lstrip()
        written = content + (tail[: closing.end()] if closing else "")
    return asked, written, closing is not None
