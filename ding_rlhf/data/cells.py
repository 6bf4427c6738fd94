"""One row, read by the column names that layouts use."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from ding_rlhf.data.layouts.turns import text_or_turns
from ding_rlhf.data.messages import Messages, check_text, describe_value
from ding_rlhf.data.readers.json_rows import parse_json
from ding_rlhf.data.readers.table import check_limits, plain_name
from ding_rlhf.errors import InputError, suggestion

_SPELLED_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


@functools.lru_cache(maxsize=256)
def _spellings(columns: tuple[Any, ...]) -> dict[str, list[Any]]:
    spellings: dict[str, list[Any]] = {}
    for column in columns:
        spellings.setdefault(plain_name(column), []).append(column)
    return spellings


class Cells:
    def __init__(self, columns: Mapping[str, Any], only_text: bool = False) -> None:
        self.columns = dict(columns)
        self.notes: list[str] = []  # what reading has cut from the row, for the log
        self._only_text = only_text
        self._spellings = _spellings(tuple(columns))

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._spellings

    def __getitem__(self, name: str) -> Any:
        if name in self.columns:
            return self.columns[name]
        alike = self._spellings.get(plain_name(name), [])
        if len(alike) > 1:
            raise InputError(f"{alike[0]!r} and {alike[1]!r} could both be the '{name}' column. Rename one.")
        if not alike:
            raise self.missing(name)
        return self.columns[alike[0]]

    def missing(self, name: str, advice: str = "") -> InputError:
        escaped = [repr(str(column)[:60])[1:-1] for column in list(self.columns)[:50]]
        return InputError(
            f"there is no '{name}' column{advice}. {suggestion(name, escaped) if escaped else ''}".strip()
        )

    def get(self, name: str) -> Any:
        """None for a cell that is missing or empty, in any container's way of saying so."""
        if name not in self:
            return None
        value = self[name]
        is_empty = (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))
        return None if is_empty else value

    def first(self, *names: str) -> str | None:
        """The first of these columns that has a value, or else the first that is there."""
        present = [name for name in names if name in self]
        return next((name for name in present if self.get(name) is not None), present[0] if present else None)

    def text(self, name: str | None) -> str:
        """An optional text."""
        return "" if name is None or self.get(name) is None else check_text(self[name], f"'{name}'")

    def turns(self, name: str) -> str | Messages:
        value = self[name]
        if self._only_text and _SPELLED_TURNS.match(value):
            value = _spelled_out(value, name)
        return text_or_turns(value, f"'{name}'")

    def items(self, name: str) -> list[Any]:
        """An optional list, which may be written as JSON text."""
        value = self.get(name)
        value = _spelled_out(value, name) if isinstance(value, str) else value
        if value is not None and not isinstance(value, list | tuple):
            raise InputError(f"'{name}' must be a list, but is {describe_value(value)}.")
        return list(value or ())

    def number(self, name: str) -> float:
        """An optional number, 0 by default."""
        value = self.get(name)
        if isinstance(value, str) and re.fullmatch(r"\s*-?(0,\d+|\d+,\d\d?)\s*", value):  # 1,234 is ambiguous
            value = value.replace(",", ".")
        try:
            number = 0.0 if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or isinstance(value, bool):
            raise InputError(f"'{name}' must be a number such as 0.5, but is {describe_value(value)}.")
        return number


def _spelled_out(text: str, name: str) -> Any:
    try:
        value = parse_json(text)
    except InputError as error:
        try:
            value = ast.literal_eval(text.strip())  # as pandas writes a list to CSV
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise InputError(f"'{name}': {error}") from error
    check_limits(value)
    return value
