"""What becomes of a row that is too long: the rules, dropping old turns, and the checks at the start."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from ding_rlhf.data.chat.history import _instructions, _longest_fitting, starting_at, turn_starts
from ding_rlhf.data.layouts.demonstrations import Demonstration
from ding_rlhf.data.layouts.row_set import RowSet
from ding_rlhf.data.messages import carry_tools
from ding_rlhf.data.order import epoch_order
from ding_rlhf.errors import InputError, blaming

log = logging.getLogger(__name__)

Overlong = Literal["drop_turns", "cut", "skip"]
_SAMPLED_ROWS = 64  # to tell whether most rows fit
_SEARCHED_ROWS = 2000  # to find one that fits


def check_overlong_rule(overlong: str) -> None:
    if overlong not in get_args(Overlong):
        raise InputError(f"overlong must be 'drop_turns', 'cut' or 'skip', but is {overlong!r}.")


def drop_old_turns_of_row(row: Any, fits: Callable[[Any], bool]) -> Any:
    """Do as `drop_old_turns`, for a preference or a demonstration."""
    return _longest_fitting(turn_starts(conversation_of(row)), lambda start: row_starting_at(row, start), fits)


def conversation_of(row: Any) -> Any:
    """Return the part of a row whose old turns may go. A demonstration's completion may have turns too."""
    if isinstance(row, Demonstration) and not isinstance(row.prompt, str) and not isinstance(row.completion, str):
        return carry_tools([*row.prompt, *row.completion], row.prompt)
    return row.prompt


def row_starting_at(row: Any, start: int) -> Any:
    if start < len(row.prompt):
        return dataclasses.replace(row, prompt=starting_at(row.prompt, start))
    rest = row.completion[start - len(row.prompt) :]
    prompt = carry_tools([*row.prompt[: _instructions(row.prompt)], rest[0]], row.prompt)
    return dataclasses.replace(row, prompt=prompt, completion=rest[1:])


def keep_filter(overlong: Overlong, fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Return a test of whether the rule keeps a preference or a demonstration, whole or shortened."""

    def is_kept(row: Any) -> bool:
        if overlong == "cut" or fits(row):
            return True
        starts = turn_starts(conversation_of(row))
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
    return rows.select(np.array(epoch_order(len(rows), 0, 0)[:count]))
