"""What every reader returns, and the limits on a row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_rlhf.data.readers.snapshot import Bytes
from ding_rlhf.errors import InputError

MAX_ROW_BYTES = 16 * 2**20
MAX_NESTING = 64
HELD_OUT = ("validation", "valid", "val", "eval", "dev", "test")  # names of splits, the preferred one first
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES // 2**20} MB."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."


@dataclass(frozen=True)
class Table:
    name: str
    container: str
    rows: Any  # has a length and takes an index; a broken row raises InputError when it is read
    numbers: np.ndarray | None = None  # the line that each row starts on; without them, rows count from 1
    only_text: bool = False  # cells have no types, so lists and numbers are spelled out
    is_text_file: bool = False  # then `name` is its path
    digest: Callable[[], str] | None = None  # a faster way to a digest than reading each row

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1 if self.numbers is None else self.numbers[index]}"


class Spans:
    """Rows that stay in the file's snapshot, and are parsed when they are read."""

    def __init__(self, data: Bytes, starts: np.ndarray, ends: np.ndarray, parse: Callable[[str], Any]) -> None:
        self._data, self._starts, self._ends, self._parse = data, starts, ends, parse

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        return self._parse(self._data[self._starts[index] : self._ends[index]].decode())


def check_limits(row: Any) -> None:
    size = 0
    level: list[Any] = [row]
    for _ in range(MAX_NESTING + 1):
        inner = {}  # by identity, since a row in memory may hold itself
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                inner[id(value)] = value
        if size > MAX_ROW_BYTES:
            raise InputError(TOO_LARGE)
        if not inner:
            return
        level = [item for value in inner.values() for item in (value.values() if isinstance(value, dict) else value)]
    raise InputError(TOO_DEEP)


@functools.lru_cache(maxsize=1024)
def plain_name(column: Any) -> str:
    """A column's name as layouts spell it: `Context Messages` is `context_messages`."""
    return "_".join(str(column).lower().replace("-", " ").split())
