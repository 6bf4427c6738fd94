"""The rules for a row that is longer than the limit (`data.overlong`), and the start-up checks that enough rows fit."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

from ding_rlhf.data.chat.history import first_start, row_starting_at, row_turn_starts
from ding_rlhf.data.layouts.row_set import RowSet
from ding_rlhf.data.order import epoch_order
from ding_rlhf.errors import InputError, blaming

log = logging.getLogger(__name__)

# Drop the oldest turns, and skip the row if that is not enough; or cut tokens off its start; or skip it.
Overlong = Literal["drop_turns", "cut", "skip"]
RowTest = Callable[[Any], bool]
_SAMPLED_ROWS = 64  # to tell whether most rows fit
_SEARCHED_ROWS = 2000  # to find one that fits


def check_overlong_rule(overlong: str) -> None:
    """Raise unless `overlong` names a rule."""
    if overlong not in get_args(Overlong):
        raise InputError(f"overlong must be 'drop_turns', 'cut' or 'skip', but is {overlong!r}.")


def drop_old_turns_of_row(row: Any, fits: RowTest) -> Any:
    """Drop as few old turns of a preference or a demonstration as make it fit. Return None if no number does."""
    start = first_start(row_turn_starts(row), lambda start: fits(row_starting_at(row, start)))
    return None if start is None else row_starting_at(row, start)


def keep_filter(overlong: Overlong, fits: RowTest) -> RowTest:
    """Return a test of whether the rule keeps a preference or a demonstration, whole or shortened."""

    def is_kept(row: Any) -> bool:
        if overlong == "cut" or fits(row):
            return True
        starts = row_turn_starts(row)
        return overlong == "drop_turns" and bool(starts) and fits(row_starting_at(row, starts[-1]))

    return is_kept


def refuse_if_none_fits(rows: RowSet[Any], is_kept: RowTest, limit: int, remedy: str) -> None:
    """Refuse data in which no row is short enough. In a large set, a random sample decides."""
    if not any(_test_random_rows(rows, is_kept, _SEARCHED_ROWS)):
        which = "Every row of" if len(rows) <= _SEARCHED_ROWS else f"Each of {_SEARCHED_ROWS} rows from"
        cause = f"is longer than {limit} tokens, so all were skipped and nothing was trained."
        raise InputError(f"{which} {rows.name} {cause} {remedy}")


def warn_if_most_are_skipped(rows: RowSet[Any], is_kept: RowTest, limit: int, remedy: str) -> None:
    """Warn if most of a small random sample of the rows is too long, and refuse the data if all of it is."""
    checked = min(len(rows), _SAMPLED_ROWS)
    skipped = sum(not kept for kept in _test_random_rows(rows, is_kept, checked))
    if skipped == checked:
        refuse_if_none_fits(rows, is_kept, limit, remedy)
    if skipped > checked / 2:
        message = "Most rows of %s will be skipped: %d of the %d checked are longer than %d tokens. %s"
        log.warning(message, rows.name, skipped, checked, limit, remedy)


def _test_random_rows(rows: RowSet[Any], test: RowTest, count: int) -> Iterator[bool]:
    """Yield the test's result for the usable ones among `count` rows, which are always the same ones."""
    for row in rows.select(epoch_order(len(rows), 0, 0)[:count]):
        with blaming(row.origin):
            yield test(row)
