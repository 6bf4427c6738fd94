"""What the sets of prompts, demonstrations and preferences share: finding, checking and counting rows."""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.containers import read_tables
from ding_rlhf.data.layouts.columns import LAYOUTS, PROMPT_COLUMNS, Layout, recognise
from ding_rlhf.data.messages import describe_value
from ding_rlhf.data.readers.digests import digest_of_bytes, digest_of_rows
from ding_rlhf.data.readers.media import refuse_media_columns
from ding_rlhf.data.readers.table import Table, check_limits, plain_name
from ding_rlhf.data.readers.text import Encoding, Quoting, Reading, by_pattern, fits
from ding_rlhf.errors import InputError, suggestion

log = logging.getLogger(__name__)

CHECKED_WHOLE = 50_000  # rows; a larger source has only the start of each file checked
_START_ROWS = 100
Row = TypeVar("Row")


class UnusableRow(InputError):
    """A well-formed row with nothing to learn from. `reason` completes "3 rows ..."."""

    def __init__(self, reason: str, origin: str = "") -> None:
        super().__init__(f"{origin} is one of the rows that {reason}.")
        self.reason, self.origin = reason, origin


class RowSet(ABC, Generic[Row]):
    """The rows of a source as they were when the set was made, whatever happens to the source later.

    `held_out` takes the validation files of a folder, or that split of a dataset, in place of the training ones.
    `encoding` and `quoting` are `data.encoding` and `data.quoting`.

    Up to CHECKED_WHOLE rows, all are checked at once and the unusable ones are left out. In a larger set `[index]`
    raises for such a row, while `take` and iteration skip it and count it in `skipped`.
    """

    kind: ClassVar[str]
    _key: str | None = None  # the column of a row that is bare text or a bare list

    def __init__(
        self,
        source: Any,
        layout: str | None = None,
        *,
        held_out: bool = False,
        encoding: Encoding = None,
        quoting: Quoting = None,
    ) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise InputError(f"There is no layout '{layout}'. {suggestion(str(layout), LAYOUTS)}")
        self._reading = Reading(encoding, quoting)
        self._tables = read_tables(source, header_names(self._key), held_out, self._reading)
        self._digest = functools.cache(functools.partial(_digest_of, self._tables))  # views share it
        self._layouts = [LAYOUTS[layout] if layout else self._recognise(table) for table in self._tables]
        self._starts = [0, *itertools.accumulate(len(table.rows) for table in self._tables)]
        self._kept: np.ndarray | None = None  # None for all
        self._is_checked = self._starts[-1] <= CHECKED_WHOLE
        self._met: Counter[str] = Counter()
        names = [table.name for table in self._tables]
        self.name = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more files"
        self.containers = list(dict.fromkeys(table.container for table in self._tables))
        self.layouts = list(dict.fromkeys(found.name for found in self._layouts))
        self.column_names: set[str] = set()
        self.skipped: Counter[str] = Counter()  # by reason
        self._check()

    @abstractmethod
    def _build(self, cells: Cells, layout: Layout, origin: str) -> Row: ...

    def __len__(self) -> int:
        return self._starts[-1] if self._kept is None else len(self._kept)

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        place = int(index if self._kept is None else self._kept[index])
        which = bisect.bisect_right(self._starts, place) - 1
        row, cells, origin = self._read(which, place - self._starts[which])
        if not self._is_checked:
            for note in cells.notes:
                self._count(note, origin)
        return row

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self.indexed(range(len(self))))

    def take(self, indices: Iterable[int]) -> list[Row]:
        """The usable rows among these."""
        return [row for _, row in self.indexed(indices)]

    def indexed(self, indices: Iterable[int]) -> Iterator[tuple[int, Row]]:
        """The usable rows among these, each with its index."""
        for index in indices:
            try:
                yield index, self[index]
            except UnusableRow as unusable:
                self.skipped[unusable.reason] += 1
                self._count(f"{unusable.reason}, and are left out", unusable.origin)

    def select(self, indices: np.ndarray) -> Self:
        """A view of some rows."""
        view = copy.copy(self)
        view._kept = indices if self._kept is None else self._kept[indices]
        view.skipped = Counter()
        return view

    def file_bounds(self) -> list[int]:
        """The index at which each file's rows begin, and then the length. A view's rows must be in their order."""
        return list(self._starts) if self._kept is None else np.searchsorted(self._kept, self._starts).tolist()

    def digest(self) -> str:
        """A short text that changes when the content or order of the rows does. A view gives its source's.

        It is the same on every machine, whatever a file's path, time, encoding, line ends or compression.
        """
        return self._digest()

    def _count(self, note: str, origin: str) -> None:
        self._met[note] += 1
        if str(self._met[note]).rstrip("0") == "1":  # at 1, 10, 100...
            log.warning("So far, %d of the rows read %s (the latest is %s).", self._met[note], note, origin)

    def _cells(self, table: Table, index: int) -> Cells:
        row = table.rows[index]
        check_limits(row)
        if isinstance(row, str):
            row = {self._key or ("prompt" if self.kind == "prompts" else "text"): row}
        elif isinstance(row, list | tuple):
            row = {self._key or ("turns" if all(isinstance(turn, str) for turn in row) else "messages"): list(row)}
        elif not isinstance(row, Mapping):
            raise InputError(f"expected an object with named columns, but found {describe_value(row)}.")
        refuse_media_columns(row)
        return Cells(row, table.only_text)

    def _read(self, which: int, index: int) -> tuple[Row, Cells, str]:
        table = self._tables[which]
        origin = table.where(index)
        try:
            cells = self._cells(table, index)
            return self._build(cells, self._layouts[which], origin), cells, origin
        except UnusableRow as unusable:
            raise UnusableRow(unusable.reason, origin) from None
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error

    def _recognise(self, table: Table) -> Layout:
        """By a vote of the first rows, so that a broken first row is reported as the broken one."""
        votes: Counter[Layout] = Counter()
        for index in range(min(len(table.rows), 20)):
            try:
                layout = recognise(self._cells(table, index))
            except InputError as error:
                raise InputError(f"{table.where(index)}: {error}") from error
            votes.update([layout] if layout else [])
        return votes.most_common(1)[0][0] if votes else LAYOUTS["trl"]

    def _check(self) -> None:
        unusable: list[int] = []
        for which, (table, layout) in enumerate(zip(self._tables, self._layouts, strict=True)):
            origins: dict[str, list[str]] = {}
            for index in range(len(table.rows) if self._is_checked else min(len(table.rows), _START_ROWS)):
                try:
                    _, cells, origin = self._read(which, index)
                    self.column_names.update(cells.columns)
                    notes = cells.notes
                except UnusableRow as row:
                    notes, origin = [f"{row.reason}, and are left out"], row.origin
                    if self._is_checked:
                        unusable.append(self._starts[which] + index)
                        self.skipped[row.reason] += 1
                for note in notes:
                    origins.setdefault(note, []).append(origin)
            log.info(
                "%s: %s in the %s layout (%s, row count %d).%s", table.name, self.kind, layout.name, table.container,
                len(table.rows), "" if self._is_checked else " Most rows are checked only when they are read.",
            )  # fmt: skip
            for note, places in origins.items() if self._is_checked else ():
                log.warning("%d of %d rows %s (the first is %s).", len(places), len(table.rows), note, places[0])
        if unusable:
            self._kept = np.delete(np.arange(len(self)), unusable)
        if not len(self):
            reasons = "; ".join(f"{count} {reason}" for reason, count in self.skipped.items())
            raise InputError(f"{self.name} has no usable rows: {reasons}.")


def header_names(key: str | None) -> set[str]:
    """The column names by which a table's header is found."""
    return {*PROMPT_COLUMNS, plain_name(key or "prompt")}


def check_text_options_apply(sets: Iterable[RowSet[Any]]) -> None:
    """Refuses an encoding or a quoting that applies to no file of these sets, which were given the same ones."""
    sets = list(sets)
    texts = [table for rows in sets for table in rows._tables if table.is_text_file]
    delimited = [table for table in texts if table.only_text]
    for reading in (rows._reading for rows in sets):
        _check_patterns("data.encoding", by_pattern(reading.encoding), "text file", texts)
        _check_patterns("data.quoting", by_pattern(reading.quoting), "CSV or TSV file", delimited)


def _check_patterns(key: str, patterns: Iterable[str], kind: str, tables: list[Table]) -> None:
    for pattern in patterns:
        if not any(fits(pattern, Path(table.name)) for table in tables):
            which = "" if pattern == "*" else f" that fits '{pattern}'"
            raise InputError(f"{key} would do nothing: the data has no {kind}{which}. Leave it out.")


def _digest_of(tables: list[Table]) -> str:
    digests = [table.digest() if table.digest else digest_of_rows(table.rows) for table in tables]
    return digest_of_bytes(f"{digest}\n".encode() for digest in digests)
