"""CSV and TSV files. The `csv` module parses them; this finds the header and indexes the rows. Cells stay text.

Arrow's reader, which is faster (0.9 s for a million rows, against 2.3 s), misreads broken quotes without an error: an
unclosed quote in the last column swallows the rest of the file, and `"Hi" he said` loses its quotes. It also numbers
records, not lines, so its errors point at the wrong line after a cell of several lines.
"""

from __future__ import annotations

import csv
import io
import logging
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ding_rlhf.data.readers.files import Snapshot, release_pages
from ding_rlhf.data.readers.table import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    LazyRows,
    Table,
    check_unique_columns,
    line_starts,
    normalise_name,
)
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # under a header of one name, a comma is part of the text
_MAX_TITLE_LINES = 30
_BLOCK_LINES = 2**12
_BAD_QUOTES = (
    "a quote is not closed, or one inside a quoted cell is not doubled. "
    "If quotes in this file are ordinary text, set data.quoting to false."
)


class _Line(NamedTuple):
    """A line that may be the header, split at one delimiter."""

    number: int  # from 0
    cells: list[str]
    delimiter: str

    def count_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def is_tsv_header(line: str, known: Collection[str]) -> bool:
    """Return whether the line has tabs between its cells, and one cell is a `known` column name."""
    cells = line[:4096].replace('"', "").split("\t")
    return len(cells) > 1 and _has_known_name(cells, known)


def is_csv_header(line: str, known: Collection[str]) -> bool:
    """Return whether the line is several bare column names, such as `prompt,answer`, and one of them is `known`."""
    cells = re.split(f"[{_DELIMITERS}]", line[:4096].replace('"', ""))
    return len(cells) > 1 and all(cell.isidentifier() for cell in cells) and _has_known_name(cells, known)


def read_csv(name: str, data: Snapshot, known: Collection[str], quoting: bool | None = None) -> Table:
    """Read a delimited file. `known` are the column names by which the header is told from a title above it.

    With `quoting` false, quotes are ordinary text. Otherwise they may enclose a cell; with None, a TSV is refused
    where that would join lines that are complete rows as they stand.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    bounds = line_starts(name, data)
    header = _find_header(name, data, bounds, known)
    if header is None:
        return Table(name, "CSV", [])
    table = _index_rows(name, data, bounds, header, quoting)
    if len(header.cells) == 1 and len(table.rows) and is_csv_header("".join(table.rows[0].values()), known):
        cause = f"looks like the header, but so does {header.cells[0]!r} above it."
        raise InputError(f"{table.where(0)} {cause} Remove one of them.")
    return table


def _has_known_name(cells: Iterable[str], known: Collection[str]) -> bool:
    return any(normalise_name(cell) in known for cell in cells)


def _find_header(name: str, data: Snapshot, bounds: np.ndarray, known: Collection[str]) -> _Line | None:
    """Return the first line with a `known` column name, or else the first that has any text. None if none has."""
    above: list[_Line] = []
    for number in range(len(bounds) - 1):
        text = data[bounds[number] : bounds[number + 1] - 1].decode()[: 2**16]
        if not text.strip(f'{_DELIMITERS} "'):
            continue
        splits = [_Line(number, next(csv.reader([text], delimiter=mark)), mark) for mark in _DELIMITERS]
        line = max(splits, key=lambda split: (_has_known_name(split.cells, known), len(split.cells)))
        # A row in the middle of a table may well hold a word such as "question".
        width = max(line.count_filled(), 2)
        in_table = above and above[-1].number == number - 1 and all(other.count_filled() >= width for other in above)
        if _has_known_name(line.cells, known) and not in_table:
            if above:
                message = "%s: the header is on line %d; %d lines of text above it are skipped."
                log.info(message, name, number + 1, len(above))
            return line
        above.append(line)
        if len(above) > _MAX_TITLE_LINES:
            break
    return above[0] if above else None


def _index_rows(name: str, data: Snapshot, bounds: np.ndarray, header: _Line, quoting: bool | None) -> Table:
    """Check every record under the header, and return a table that knows which lines each one spans."""
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    style = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": style, "skipinitialspace": is_spaced}
    reader = csv.reader(_lines_from(header.number, data, bounds), strict=True, **dialect)
    starts, ends = array("q"), array("q")  # in lines
    start, repeated_headers = header.number, 0
    try:
        heading = next(reader)
        names = [cell.strip() for cell in heading]
        while names and not names[-1]:
            names.pop()
        check_unique_columns(f"{name}, row {start + 1}", [column for column in names if column])
        width, start = len(names), header.number + reader.line_num
        # Concatenated files repeat the header, after a byte-order mark if they had one.
        headings = [heading, [f"\ufeff{heading[0]}", *heading[1:]], [f'\ufeff"{heading[0]}"', *heading[1:]]]
        for cells in reader:
            end = header.number + reader.line_num
            if cells in headings:
                repeated_headers += 1
            elif "".join(cells).strip():
                if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                    hint = f" Put quotes around text that holds {delimiter!r}." if len(cells) > width else ""
                    cause = f"the header has {width} cells, but this row has {len(cells)} ({cells[0]!r:.40}, ...)."
                    raise InputError(f"{name}, row {start + 1}: {cause}{hint}")
                if end > start + 1 and quoting is None and delimiter == "\t":
                    _refuse_joined_rows(f"{name}, row {start + 1}", data[bounds[start] : bounds[end] - 1], len(heading))
                starts.append(start)
                ends.append(end)
            start = end
    except csv.Error as error:
        raise InputError(f"{name}, row {start + 1}: {TOO_LARGE if 'limit' in str(error) else _BAD_QUOTES}") from error
    if repeated_headers:
        log.info("%s: %d repeats of the header are skipped.", name, repeated_headers)

    def parse(text: str) -> dict[str, str]:
        pairs = zip(names, next(csv.reader(io.StringIO(text), **dialect)), strict=False)
        return {column or f"column_{n}": cell for n, (column, cell) in enumerate(pairs, 1) if column or cell}

    lines = np.array(starts)
    rows = LazyRows(data, bounds[lines], bounds[np.array(ends)], parse)
    return Table(name, "TSV" if delimiter == "\t" else "CSV", rows, lines + 1, only_text=True)


def _refuse_joined_rows(where: str, record: bytes, width: int) -> None:
    """Raise if each line of a TSV record is a complete row: its quotes may be text that opens one and ends another."""
    lines = [line for line in record.split(b"\n") if line]
    if all(line.count(b"\t") == width - 1 for line in lines):
        raise InputError(
            f"{where}: quotes join {len(lines)} lines into one row, yet each line is a whole row. "
            "Set data.quoting to false if quotes in this file are ordinary text, or to true if they enclose cells."
        )


def _lines_from(first: int, data: Snapshot, bounds: np.ndarray) -> Iterator[str]:
    """Yield the lines from number `first` on, decoding a block at a time."""
    count = len(bounds) - 1
    for line in range(first, count, _BLOCK_LINES):
        yield from io.StringIO(data[bounds[line] : bounds[min(line + _BLOCK_LINES, count)]].decode())
        release_pages(data)
