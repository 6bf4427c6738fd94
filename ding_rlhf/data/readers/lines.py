"""Files with a row on each line."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ding_rlhf.data.readers.snapshot import CHUNK, Bytes, chunks, release
from ding_rlhf.data.readers.table import MAX_ROW_BYTES, TOO_LARGE, Spans, Table
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)

# The first bytes of white space and of a byte-order mark, which joined files have in their middle.
_MAY_BE_BLANK = np.array([byte <= 0x20 or byte in b"\xc2\xe2\xe3\xef" for byte in range(256)])
_FIRST_LINE = re.compile(rb"(?:[ \t]*+\n|\xef\xbb\xbf)*+([^\n]{0,%d}+)(?:\n|\Z)" % MAX_ROW_BYTES)


def line_starts(name: str, data: Bytes) -> np.ndarray:
    """Line `i` is `data[starts[i] : starts[i + 1] - 1]`. Only a line feed ends one: U+2028 does not."""
    breaks = [np.flatnonzero(np.frombuffer(c, np.uint8) == 10) + (n * CHUNK + 1) for n, c in enumerate(chunks(data))]
    starts = np.concatenate([[0], *breaks, [len(data) + 1]])
    too_long = np.flatnonzero(np.diff(starts) > MAX_ROW_BYTES + 1)
    if len(too_long):
        raise InputError(f"{name}, row {too_long[0] + 1}: {TOO_LARGE}")
    return starts


def first_line(data: Bytes) -> str:
    """The first line that is not blank, or "" if it is past the limit of a row."""
    found = _FIRST_LINE.match(data)
    return found[1].decode() if found else ""


def read_plain_text(name: str, data: Bytes) -> Table:
    """Nobody sees the spaces that end a line, yet they would change its tokens."""
    if padded := sum(chunk.count(b" \n") + chunk.count(b"\t\n") for chunk in chunks(data)):
        log.info("%s: spaces are dropped from the end of %d of its lines.", name, padded)
    return read_lines(name, data, "plain text", lambda line: line.rstrip(" \t"))


def read_lines(name: str, data: Bytes, container: str, parse: Callable[[str], Any]) -> Table:
    bounds = line_starts(name, data)
    lines = np.flatnonzero(np.diff(bounds) > 1)
    filled = np.ones(len(lines), bool)
    for block in range(0, len(lines), 2**14):
        starts, ends = bounds[lines[block : block + 2**14]], bounds[lines[block : block + 2**14] + 1] - 1
        for place in np.flatnonzero(_MAY_BE_BLANK[np.frombuffer(data, np.uint8)[starts]]).tolist():
            filled[block + place] = bool(data[starts[place] : ends[place]].decode().lstrip("\ufeff").strip())
        release(data)
    lines = lines[filled]
    rows = Spans(data, bounds[lines], bounds[lines + 1] - 1, lambda line: parse(line.lstrip("\ufeff")))
    return Table(name, container, rows, lines + 1)
