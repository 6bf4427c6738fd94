"""CSV and TSV. Every cell stays text."""

from __future__ import annotations

import csv
import io
import logging
import re
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_rlhf.data.readers.lines import first_line, line_starts
from ding_rlhf.data.readers.snapshot import Bytes, release
from ding_rlhf.data.readers.table import MAX_ROW_BYTES, TOO_LARGE, Spans, Table, plain_name
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # under a header of one name, a comma is part of the text
_TITLE_LINES = 30


@dataclass(frozen=True)
class _Header:
    line: int  # from 0
    cells: list[str]
    delimiter: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def has_any(self, known: Collection[str]) -> bool:
        return any(plain_name(cell) in known for cell in self.cells)


def starts_with_tsv_header(data: Bytes, known: Collection[str]) -> bool:
    cells = first_line(data)[:4096].replace('"', "").split("\t")
    return len(cells) > 1 and _Header(0, cells, "\t").has_any(known)


def is_csv_header(line: str, known: Collection[str]) -> bool:
    """Whether the line is several bare column names, such as `prompt,answer`, and one of them is known."""
    cells = re.split(f"[{_DELIMITERS}]", line[:4096].replace('"', ""))
    are_names = len(cells) > 1 and all(cell.isidentifier() for cell in cells)
    return are_names and any(plain_name(cell) in known for cell in cells)


def read_csv(name: str, data: Bytes, known: Collection[str], quoting: bool | None = None) -> Table:
    """`known` are names by which the header is told from a title above it.

    With `quoting` false, quotes are ordinary text. Otherwise they may enclose a cell; with None, a TSV is refused
    where that would join lines that are whole rows as they stand.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    bounds = line_starts(name, data)
    header = _find_header(name, data, bounds, known)
    if header is None:
        return Table(name, "CSV", [])
    table = _index(name, data, bounds, header, quoting)
    if len(header.cells) == 1 and len(table.rows) and is_csv_header("".join(table.rows[0].values()), known):
        raise InputError(
            f"{table.where(0)} looks like the header, but so does {header.cells[0]!r} above it. Remove one of them."
        )
    return table


def _find_header(name: str, data: Bytes, bounds: np.ndarray, known: Collection[str]) -> _Header | None:
    seen: list[_Header] = []
    for line in range(len(bounds) - 1):
        text = data[bounds[line] : bounds[line + 1] - 1].decode()[: 2**16]
        if not text.strip(f'{_DELIMITERS} "'):
            continue
        splits = [_Header(line, next(csv.reader([text], delimiter=mark)), mark) for mark in _DELIMITERS]
        header = max(splits, key=lambda split: (split.has_any(known), len(split.cells)))
        # A row in the midst of a table may well hold a word such as "question".
        in_table = seen and seen[-1].line == line - 1 and all(s.filled >= max(header.filled, 2) for s in seen)
        if header.has_any(known) and not in_table:
            if seen:
                log.info(
                    "%s: the header is on line %d; %d lines of text above it are skipped.", name, line + 1, len(seen)
                )
            return header
        seen.append(header)
        if len(seen) > _TITLE_LINES:
            break
    return seen[0] if seen else None


def _column_names(name: str, header: _Header) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    if repeated := [column for place, column in enumerate(names) if column and column in names[:place]]:
        raise InputError(f"{name}, row {header.line + 1}: two columns are named {repeated[0]!r}.")
    return names


def _index(name: str, data: Bytes, bounds: np.ndarray, header: _Header, quoting: bool | None) -> Table:
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    style = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": style, "skipinitialspace": is_spaced}
    reader = csv.reader(_lines(data, bounds, header.line), strict=True, **dialect)
    firsts, lasts, first, repeats = array("q"), array("q"), header.line, 0
    try:
        heading = next(reader)
        names = _column_names(name, _Header(header.line, heading, delimiter))
        width, first = len(names), header.line + reader.line_num
        # Files that were joined repeat the header, after a byte-order mark if they had one.
        headings = [heading, *([f"\ufeff{cell}", *heading[1:]] for cell in (heading[0], f'"{heading[0]}"'))]
        for cells in reader:
            last = header.line + reader.line_num
            if cells in headings:
                repeats += 1
            elif "".join(cells).strip():
                if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                    hint = f" Put quotes around text that holds {delimiter!r}." if len(cells) > width else ""
                    cause = f"the header has {width} cells, but this row has {len(cells)} ({cells[0]!r:.40}, ...)."
                    raise InputError(f"{name}, row {first + 1}: {cause}{hint}")
                if last > first + 1 and quoting is None and delimiter == "\t":
                    _refuse_joined_rows(name, data[bounds[first] : bounds[last] - 1], len(heading), first + 1)
                firsts.append(first)
                lasts.append(last)
            first = last
    except csv.Error as error:
        quotes = "a quote is not closed, or one inside a quoted cell is not doubled."
        quotes += " If quotes in this file are ordinary text, set data.quoting to false."
        raise InputError(f"{name}, row {first + 1}: {TOO_LARGE if 'limit' in str(error) else quotes}") from error
    if repeats:
        log.info("%s: %d repeats of the header are skipped.", name, repeats)

    def parse(text: str) -> dict[str, str]:
        cells = enumerate(zip(names, next(csv.reader(io.StringIO(text), **dialect)), strict=False), 1)
        return {column or f"column_{place}": cell for place, (column, cell) in cells if column or cell}

    lines = np.array(firsts)
    rows = Spans(data, bounds[lines], bounds[np.array(lasts)], parse)
    return Table(name, "TSV" if delimiter == "\t" else "CSV", rows, lines + 1, only_text=True)


def _refuse_joined_rows(name: str, record: bytes, width: int, row: int) -> None:
    """In a TSV with no quoting, a quote that begins one row and another that ends a later one would join them."""
    lines = [line for line in record.split(b"\n") if line]
    if all(line.count(b"\t") == width - 1 for line in lines):
        raise InputError(
            f"{name}, row {row}: quotes join {len(lines)} lines into one row, yet each line is a whole row. "
            "Set data.quoting to false if quotes in this file are ordinary text, or to true if they enclose cells."
        )


def _lines(data: Bytes, bounds: np.ndarray, first: int) -> Iterator[str]:
    for line in range(first, len(bounds) - 1, 2**12):
        yield from io.StringIO(data[bounds[line] : bounds[min(line + 2**12, len(bounds) - 1)]].decode())
        release(data)
