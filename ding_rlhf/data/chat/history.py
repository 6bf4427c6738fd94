"""Shortening a conversation by dropping its oldest turns. Its system message and its tools always stay."""

from __future__ import annotations

import bisect
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from ding_rlhf.data.messages import Messages, carry_tools, is_transcript


def drop_old_turns(prompt: str | Messages, fits: Callable[[Any], bool]) -> str | Messages | None:
    """Drop as few old turns of an overlong prompt as make it fit. Return None if even its last turn does not."""
    start = first_start(turn_starts(prompt), lambda start: fits(starting_at(prompt, start)))
    return None if start is None else starting_at(prompt, start)


def first_start(starts: Sequence[int], is_short_enough: Callable[[int], bool]) -> int | None:
    """Return the first start that is short enough, or None. It bisects, since trying each would take quadratic time."""
    found = bisect.bisect_left(starts, True, key=is_short_enough)
    return starts[found] if found < len(starts) else None


def turn_starts(prompt: str | Messages) -> list[int]:
    """Return the places where a conversation could begin instead: at each of the user's turns but the opening one.

    They are indices of messages, or of characters. Text has them only if it is a "Human:" and "Assistant:" transcript.
    """
    if isinstance(prompt, str):
        turns = re.finditer(r"\n\nHuman:", prompt) if is_transcript(prompt) else ()
        first = len(prompt) - len(prompt.lstrip())
        return [turn.start() for turn in turns if turn.start() > first]
    return [place for place in range(_count_system(prompt) + 1, len(prompt)) if prompt[place]["role"] == "user"]


def starting_at(prompt: str | Messages, start: int) -> str | Messages:
    """Return the conversation from one of its `turn_starts` on."""
    if isinstance(prompt, str):
        leading_space = prompt[: len(prompt) - len(prompt.lstrip())]
        return type(prompt)(leading_space + prompt[start:].lstrip())  # `Rendered` text stays so
    return carry_tools([*prompt[: _count_system(prompt)], *prompt[start:]], prompt)


def row_turn_starts(row: Any) -> list[int]:
    """Return the `turn_starts` of a preference or a demonstration, whose completion may have turns too."""
    has_later_turns = isinstance(row.prompt, list) and isinstance(getattr(row, "completion", None), list)
    return turn_starts([*row.prompt, *row.completion] if has_later_turns else row.prompt)


def row_starting_at(row: Any, start: int) -> Any:
    """Return a copy of a preference or a demonstration, from one of its `row_turn_starts` on."""
    if start < len(row.prompt):
        return dataclasses.replace(row, prompt=starting_at(row.prompt, start))
    question, *rest = row.completion[start - len(row.prompt) :]
    prompt = carry_tools([*row.prompt[: _count_system(row.prompt)], question], row.prompt)
    return dataclasses.replace(row, prompt=prompt, completion=rest)


def _count_system(messages: Messages) -> int:
    """Return the number of system messages that open a conversation."""
    others = (place for place, message in enumerate(messages) if message["role"] not in ("system", "developer"))
    return next(others, len(messages))
