"""JSON and JSON Lines, told apart by their content."""

from __future__ import annotations

import json
import re
from array import array
from typing import Any

import numpy as np

from ding_rlhf.data.readers.json_text import syntax_fault
from ding_rlhf.data.readers.lines import first_line, read_lines
from ding_rlhf.data.readers.snapshot import Bytes, chunks, release
from ding_rlhf.data.readers.table import HELD_OUT, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Spans, Table
from ding_rlhf.errors import InputError, describe

_DECODER = json.JSONDecoder(strict=False)  # a tab typed inside a string is harmless
_SPACE = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")
_AFTER_ITEM = re.compile(rb"\s*(,?)\s*(\]?)")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts", "train")


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON ({syntax_fault(error)} at column {error.colno}).") from error
    except RecursionError as error:
        raise InputError(TOO_DEEP) from error
    except ValueError as error:
        raise InputError(f"not readable as JSON ({describe(error)}).") from error


def first_line_value(data: Bytes) -> Any:
    """The JSON value that fills the first line, or None."""
    try:
        return parse_json(first_line(data))
    except InputError:
        return None


def read_json(name: str, data: Bytes, held_out: bool = False) -> Table:
    """`held_out` picks among splits, in a file of the form {"train": [...], "test": [...]}."""
    start = _skip_space(data, 0)
    line_end = data.find(b"\n", start, start + MAX_ROW_BYTES + 1)
    if line_end >= 0 and _skip_space(data, line_end) < len(data) and first_line_value(data) is not None:
        return read_lines(name, data, "JSON Lines", parse_json)
    scan = _Scan(name, data)
    if data[start : start + 1] == b"[":
        scan.array(start)
        return Table(name, "JSON", scan.rows())
    lines = scan.values(start)
    rows = scan.rows()
    if len(rows) == 1 and isinstance(only := rows[0], dict):
        wrapped = [value for key, value in only.items() if key in _WRAPPERS and isinstance(value, list)]
        is_row = only.keys() & {"prompt", "messages", "instruction", "question", "text"}
        if len(wrapped) == 1 and not is_row:
            splits = [key for key in HELD_OUT if isinstance(only.get(key), list)]
            if held_out and splits:
                return Table(name, "JSON", only[splits[0]])
            return Table(name, "JSON", wrapped[0])
    return Table(name, "JSON", rows, np.array(lines))


def _skip_space(data: Bytes, start: int) -> int:
    found = _SPACE.match(data, start)
    return found.end() if found else start


class _Scan:
    """Finds where values begin and end, through a window that always holds a whole row."""

    def __init__(self, name: str, data: Bytes) -> None:
        self._name, self._data = name, data
        self._starts, self._ends = array("q"), array("q")
        self._base, self._window = 0, ""

    def rows(self) -> Spans:
        return Spans(self._data, np.array(self._starts), np.array(self._ends), parse_json)

    def array(self, opening: int) -> None:
        data, place = self._data, _skip_space(self._data, opening + 1)
        is_closed = data[place : place + 1] == b"]"
        place += is_closed
        while not is_closed:
            row = len(self._starts) + 1
            after = _AFTER_ITEM.match(data, self._value(place, row))
            assert after  # every part of the pattern is optional
            place, is_closed = after.end(), bool(after[2])
            if not (is_closed or after[1]):
                cause = "The file ends before the closing ']'" if place == len(data) else "Expecting ',' or ']'"
                raise self._broken(row, cause, place)
        if (rest := _skip_space(data, place)) < len(data):
            raise self._broken(len(self._starts) + 1, "More follows the closing ']'", rest)

    def values(self, place: int) -> list[int]:
        """Values one after another, each on any number of lines. Returns the lines they start on."""
        lines: list[int] = []
        line, counted = 1, 0
        while place < len(self._data):
            line, counted = line + self._data[counted:place].count(b"\n"), place
            lines.append(line)
            place = _skip_space(self._data, self._value(place, line))
        return lines

    def _value(self, start: int, row: int) -> int:
        window_end = self._base + len(self._window)
        if window_end < len(self._data) and window_end <= start + MAX_ROW_BYTES:
            # In Latin-1 a character's place is its byte's place.
            self._base, self._window = start, self._data[start : start + MAX_ROW_BYTES * 3 // 2].decode("latin-1")
            window_end = start + len(self._window)
            release(self._data)
        try:
            end = self._base + _DECODER.raw_decode(self._window, start - self._base)[1]
        except json.JSONDecodeError as error:
            end = window_end if error.msg.startswith("Unterminated") else self._base + error.pos
            if end - start <= MAX_ROW_BYTES:
                raise self._broken(row, syntax_fault(error), self._base + error.pos) from error
        except (RecursionError, ValueError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else f"not readable as JSON ({describe(error)})."
            raise InputError(f"{self._name}, row {row}: {cause}") from error
        if end - start > MAX_ROW_BYTES:
            raise InputError(f"{self._name}, row {row}: {TOO_LARGE}")
        self._starts.append(start)
        self._ends.append(end)
        return end

    def _broken(self, row: int, cause: str, place: int) -> InputError:
        line = 1 + sum(chunk.count(b"\n") for chunk in chunks(self._data, place))
        column = place - self._data.rfind(b"\n", 0, place)
        return InputError(f"{self._name}, row {row}: not valid JSON ({cause} at line {line}, column {column}).")
