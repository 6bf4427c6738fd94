"""Dropping the oldest turns of a conversation."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ding_rlhf.data.layouts.pairs import is_transcript
from ding_rlhf.data.messages import Messages, carry_tools

Row = TypeVar("Row")


def turn_starts(prompt: str | Messages) -> list[int]:
    """Return the places where a conversation could begin instead: at each of the user's turns but the opening one.

    Text has such places only if it is a transcript of "Human:" and "Assistant:" turns.
    """
    if isinstance(prompt, str):
        turns = re.finditer(r"\n\nHuman:", prompt) if is_transcript(prompt) else ()
        first = len(prompt) - len(prompt.lstrip())
        return [turn.start() for turn in turns if turn.start() > first]
    return [place for place in range(_instructions(prompt) + 1, len(prompt)) if prompt[place]["role"] == "user"]


def starting_at(prompt: Any, start: int) -> Any:
    """Return the conversation from one of its `turn_starts` on, still with its system message and tools."""
    if isinstance(prompt, str):
        opening = prompt[: len(prompt) - len(prompt.lstrip())]
        return type(prompt)(opening + prompt[start:].lstrip())
    return carry_tools([*prompt[: _instructions(prompt)], *prompt[start:]], prompt)


def _instructions(messages: Messages) -> int:
    """The number of system messages that open a conversation."""
    others = (place for place, message in enumerate(messages) if message["role"] not in ("system", "developer"))
    return next(others, len(messages))


def drop_old_turns(prompt: str | Messages, fits: Callable[[Any], bool]) -> str | Messages | None:
    """Drop as few old turns of an overlong prompt as make it fit. Return None if even its last turn does not."""
    return _longest_fitting(turn_starts(prompt), lambda start: starting_at(prompt, start), fits)


def _longest_fitting(starts: Sequence[int], version: Callable[[int], Row], fits: Callable[[Row], bool]) -> Row | None:
    """By bisection, since trying each start in turn would take quadratic time in a long conversation."""
    found = bisect.bisect_left(starts, True, key=lambda start: fits(version(start)))
    return version(starts[found]) if found < len(starts) else None
