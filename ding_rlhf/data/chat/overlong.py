"""What becomes of a row that is too long: the rules, dropping old turns, and the checks at the start."""

from __future__ import annotations

import bisect
import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from ding_rlhf.data.demonstrations import Demonstration
from ding_rlhf.data.layouts.pairs import is_transcript
from ding_rlhf.data.messages import Messages, keeping_tools
from ding_rlhf.data.order import shuffled
from ding_rlhf.data.row_set import RowSet
from ding_rlhf.errors import InputError, blaming

log = logging.getLogger(__name__)

Overlong = Literal["drop_turns", "cut", "skip"]
Row = TypeVar("Row")
_SAMPLED_ROWS = 64  # to tell whether most rows fit
_SEARCHED_ROWS = 2000  # to find one that fits


def check_rule(overlong: str) -> None:
    if overlong not in get_args(Overlong):
        raise InputError(f"overlong must be 'drop_turns', 'cut' or 'skip', but is {overlong!r}.")


def later_starts(prompt: str | Messages) -> list[int]:
    """Return the places where a conversation could begin instead: at each of the user's turns but the opening one.

    Text has such places only if it is a transcript of "Human:" and "Assistant:" turns.
    """
    if isinstance(prompt, str):
        turns = re.finditer(r"\n\nHuman:", prompt) if is_transcript(prompt) else ()
        first = len(prompt) - len(prompt.lstrip())
        return [turn.start() for turn in turns if turn.start() > first]
    return [place for place in range(_instructions(prompt) + 1, len(prompt)) if prompt[place]["role"] == "user"]


def starting_at(prompt: Any, start: int) -> Any:
    """Return the conversation from one of its `later_starts` on, still with its system message and tools."""
    if isinstance(prompt, str):
        opening = prompt[: len(prompt) - len(prompt.lstrip())]
        return type(prompt)(opening + prompt[start:].lstrip())
    return keeping_tools([*prompt[: _instructions(prompt)], *prompt[start:]], prompt)


def _instructions(messages: Messages) -> int:
    """The number of system messages that open a conversation."""
    others = (place for place, message in enumerate(messages) if message["role"] not in ("system", "developer"))
    return next(others, len(messages))


def latest_turns(prompt: str | Messages, fits: Callable[[Any], bool]) -> str | Messages | None:
    """Drop as few old turns of an overlong prompt as make it fit. Return None if even its last turn does not."""
    return _longest_fitting(later_starts(prompt), lambda start: starting_at(prompt, start), fits)


def row_with_latest_turns(row: Any, fits: Callable[[Any], bool]) -> Any:
    """Do as `latest_turns`, for a preference or a demonstration."""
    return _longest_fitting(later_starts(conversation_of(row)), lambda start: row_starting_at(row, start), fits)


def conversation_of(row: Any) -> Any:
    """Return the part of a row whose old turns may go. A demonstration's completion may have turns too."""
    if isinstance(row, Demonstration) and not isinstance(row.prompt, str) and not isinstance(row.completion, str):
        return keeping_tools([*row.prompt, *row.completion], row.prompt)
    return row.prompt


def row_starting_at(row: Any, start: int) -> Any:
    if start < len(row.prompt):
        return dataclasses.replace(row, prompt=starting_at(row.prompt, start))
    rest = row.completion[start - len(row.prompt) :]
    prompt = keeping_tools([*row.prompt[: _instructions(row.prompt)], rest[0]], row.prompt)
    return dataclasses.replace(row, prompt=prompt, completion=rest[1:])


def _longest_fitting(starts: Sequence[int], version: Callable[[int], Row], fits: Callable[[Row], bool]) -> Row | None:
    """By bisection, since trying each start in turn would take quadratic time in a long conversation."""
    found = bisect.bisect_left(starts, True, key=lambda start: fits(version(start)))
    return version(starts[found]) if found < len(starts) else None


def keeps(overlong: Overlong, fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Return a test of whether the rule keeps a preference or a demonstration, whole or shortened."""

    def is_kept(row: Any) -> bool:
        if overlong == "cut" or fits(row):
            return True
        starts = later_starts(conversation_of(row))
        return overlong == "drop_turns" and bool(starts) and fits(row_starting_at(row, starts[-1]))

    return is_kept


def refuse_if_none_fits(rows: RowSet[Any], is_kept: Callable[[Any], bool], limit: int, remedy: str) -> None:
    """Refuse data in which no row is short enough. In a large set, a random sample decides."""
    sample = _random_rows(rows, _SEARCHED_ROWS)
    for row in sample:
        with blaming(row.origin):
            if is_kept(row):
                return
    which = f"Every row of {rows.name}" if len(sample) == len(rows) else f"Each of {len(sample)} rows from {rows.name}"
    raise InputError(f"{which} is longer than {limit} tokens, so all were skipped and nothing was trained. {remedy}")


def warn_if_most_are_skipped(rows: RowSet[Any], is_kept: Callable[[Any], bool], limit: int, remedy: str) -> None:
    sample, skipped = _random_rows(rows, _SAMPLED_ROWS), 0
    for row in sample:
        with blaming(row.origin):
            skipped += not is_kept(row)
    if skipped == len(sample):
        refuse_if_none_fits(rows, is_kept, limit, remedy)
    if skipped > len(sample) / 2:
        log.warning(
            "Most rows of %s will be skipped: %d of the %d checked are longer than %d tokens. %s",
            rows.name, skipped, len(sample), limit, remedy,
        )  # fmt: skip


def _random_rows(rows: RowSet[Any], count: int) -> RowSet[Any]:
    return rows.select(np.array(shuffled(len(rows), 0, 0)[:count]))
