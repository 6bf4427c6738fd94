"""JSON Lines and JSON arrays, told apart by their content. The standard parser reads each row; this only finds them.

The libraries were measured on an array of a million rows (204 MB), which this indexes in 3.4 s and 178 MB:

- `datasets` takes 10.8 s and 1.6 GB. It reads JSON through Arrow, which changes rows: it adds absent keys as None,
  turns "2024-01-02" into a timestamp, and refuses a column that is text in one row and a list in the next.
- `ijson` gives no offsets, so its rows must be written out again, which takes 4.7 s. Its errors have no line or column.
  It refuses NaN and integers past 64 bits, which Python writes, and silently reads half a surrogate pair as "?".
"""

import json
import re
from array import array
from typing import Any

import numpy as np

from ding_rlhf.data.readers.files import Snapshot, chunks, release_pages
from ding_rlhf.data.readers.table import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, LazyRows, Table, first_line, read_lines
from ding_rlhf.errors import InputError, describe

ROW_DECODER = json.JSONDecoder(strict=False)  # a tab typed inside a string is harmless
_SLIPS = {  # by what stands where the parser stopped
    ("```",): "A Markdown fence",
    ("//", "/*", "#"): "A comment",
    ("'",): "Single quotes in place of double ones",
}
_SPACE = re.compile(rb"(?:\s+|\xef\xbb\xbf)*+")  # with byte-order marks, which concatenated files have in their middle
_AFTER_ITEM = re.compile(rb"\s*(,?)\s*(\]?)")
HELD_OUT_SPLITS = ("validation", "valid", "val", "eval", "dev", "test")  # in order of preference
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "prompts", "train")
_ROW_KEYS = {"prompt", "messages", "instruction", "question", "text"}


def parse_json(text: str) -> Any:
    """Parse a row or a cell. The error does not say where it is from: the caller adds that."""
    try:
        return ROW_DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON ({describe_syntax_error(error)} at column {error.colno}).") from error
    except RecursionError as error:
        raise InputError(TOO_DEEP) from error
    except ValueError as error:  # such as an integer of thousands of digits
        raise InputError(f"not readable as JSON ({describe(error)}).") from error


def parse_document(text: str | bytes, name: str, **options: Any) -> Any:
    """Parse a whole file or request, which errors call `name`. `options` are those of `json.loads`."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        place = f"at line {error.lineno}, column {error.colno}"
        raise InputError(f"{name} is not valid JSON ({describe_syntax_error(error)} {place}).") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({describe(error)}).") from error


def reject_duplicate_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict, or raise if a key is repeated. It serves as an `object_pairs_hook`."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key '{key}' is there twice, so the first would be lost.")
        found[key] = value
    return found


def describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Return the cause of a syntax error: a known slip, or else the parser's own words."""
    before, after = error.doc[max(error.pos - 80, 0) : error.pos], error.doc[error.pos : error.pos + 3]
    if before.rstrip().endswith(",") and after.startswith(("}", "]")):
        return "A comma before the closing bracket"
    return next((slip for start, slip in _SLIPS.items() if after.startswith(start)), error.msg.removesuffix(" at"))


def read_json(name: str, data: Snapshot, held_out: bool = False) -> Table:
    """Read JSON Lines, an array, values that span lines, or an array under a key such as "data".

    `held_out` chooses the split in a file of the form {"train": [...], "test": [...]}.
    """
    start = _skip_space(data, 0)
    line_end = data.find(b"\n", start, start + MAX_ROW_BYTES + 1)
    if line_end >= 0 and _skip_space(data, line_end) < len(data) and parse_first_line(data) is not None:
        return read_lines(name, data, "JSON Lines", parse_json)
    scanner = _Scanner(name, data)
    if data[start : start + 1] == b"[":
        return scanner.read_array(start)
    table = scanner.read_values(start)
    document = table.rows[0] if len(table.rows) == 1 else None
    if isinstance(document, dict) and not document.keys() & _ROW_KEYS:
        wrappers = [key for key in _WRAPPER_KEYS if isinstance(document.get(key), list)]
        splits = [key for key in HELD_OUT_SPLITS if held_out and isinstance(document.get(key), list)]
        if len(wrappers) == 1:
            return Table(name, "JSON", document[(splits or wrappers)[0]])
    return table


def parse_first_line(data: Snapshot) -> Any:
    """Return the JSON value that fills the first line, or None if there is no such value."""
    try:
        return parse_json(first_line(data))
    except InputError:
        return None


def _skip_space(data: Snapshot, start: int) -> int:
    found = _SPACE.match(data, start)
    return found.end() if found else start


class _Scanner:
    """Finds the byte offsets of JSON values, by parsing them in a sliding window that always holds a whole row."""

    def __init__(self, name: str, data: Snapshot) -> None:
        self._name, self._data = name, data
        self._starts, self._ends = array("q"), array("q")
        self._window, self._window_start = "", 0

    def read_array(self, bracket: int) -> Table:
        """Return the items of the array that opens at the offset `bracket`."""
        data = self._data
        offset = _skip_space(data, bracket + 1)
        is_closed = data[offset : offset + 1] == b"]"
        offset += is_closed
        while not is_closed:
            row = len(self._starts) + 1
            after = _AFTER_ITEM.match(data, self._scan_value(offset, row))
            assert after  # every part of the pattern is optional
            offset, is_closed = after.end(), bool(after[2])
            if not (is_closed or after[1]):
                cause = "The file ends before the closing ']'" if offset == len(data) else "Expecting ',' or ']'"
                raise self._syntax_error(row, cause, offset)
        if (rest := _skip_space(data, offset)) < len(data):
            raise self._syntax_error(len(self._starts) + 1, "More follows the closing ']'", rest)
        return self._table(None)

    def read_values(self, offset: int) -> Table:
        """Return the values that follow one another from `offset` on, each numbered by the line that it starts on."""
        lines, line, counted = [], 1, 0
        while offset < len(self._data):
            line += self._data[counted:offset].count(b"\n")
            lines.append(line)
            counted, offset = offset, _skip_space(self._data, self._scan_value(offset, line))
        return self._table(np.array(lines))

    def _table(self, numbers: np.ndarray | None) -> Table:
        rows = LazyRows(self._data, np.array(self._starts), np.array(self._ends), parse_json)
        return Table(self._name, "JSON", rows, numbers)

    def _scan_value(self, start: int, row: int) -> int:
        """Record the value that begins at `start`, and return the offset of its end."""
        window_end = self._window_start + len(self._window)
        if window_end < len(self._data) and window_end <= start + MAX_ROW_BYTES:
            # In Latin-1, a character's index is its byte's offset.
            self._window = self._data[start : start + MAX_ROW_BYTES * 3 // 2].decode("latin-1")
            self._window_start, window_end = start, start + len(self._window)
            release_pages(self._data)
        try:
            end = self._window_start + ROW_DECODER.raw_decode(self._window, start - self._window_start)[1]
        except json.JSONDecodeError as error:
            end = window_end if error.msg.startswith("Unterminated") else self._window_start + error.pos
            if end - start <= MAX_ROW_BYTES:  # otherwise it is the window that cut the row short
                raise self._syntax_error(row, describe_syntax_error(error), self._window_start + error.pos) from error
        except (RecursionError, ValueError) as error:
            cause = TOO_DEEP if isinstance(error, RecursionError) else f"not readable as JSON ({describe(error)})."
            raise InputError(f"{self._name}, row {row}: {cause}") from error
        if end - start > MAX_ROW_BYTES:
            raise InputError(f"{self._name}, row {row}: {TOO_LARGE}")
        self._starts.append(start)
        self._ends.append(end)
        return end

    def _syntax_error(self, row: int, cause: str, offset: int) -> InputError:
        line = 1 + sum(chunk.count(b"\n") for chunk in chunks(self._data, offset))
        column = offset - self._data.rfind(b"\n", 0, offset)
        return InputError(f"{self._name}, row {row}: not valid JSON ({cause} at line {line}, column {column}).")
