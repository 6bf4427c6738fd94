"""What the user can say about how text files are read: `data.encoding` and `data.quoting`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import webencodings  # type: ignore[import-untyped]

from ding_rlhf.errors import InputError, suggestion

Value = TypeVar("Value", str, bool)
# One value for every file, or values by the file's name, path or pattern.
Encoding = str | Mapping[str, str] | None
Quoting = bool | Mapping[str, bool] | None

# Labels of the WHATWG standard that do not decode what they name. For ASCII it would take any byte as Windows-1252.
_ASCII_LABELS = ("ascii", "us-ascii", "ansi_x3.4-1968")
_ENCODINGS = {
    label: name
    for label, name in webencodings.LABELS.items()
    if name not in ("replacement", "x-user-defined") and label not in _ASCII_LABELS
}


@dataclass(frozen=True)
class Reading:
    """The settings for the text files of one source. An unknown encoding is refused."""

    encoding: Encoding = None
    quoting: Quoting = None

    def __post_init__(self) -> None:
        for label in by_pattern(self.encoding).values():
            if str(label).strip().lower() in _ASCII_LABELS:
                raise InputError(f"data.encoding is '{label}'. ASCII is part of UTF-8, so leave the key out.")
            if str(label).strip().lower() not in _ENCODINGS:
                names = sorted(set(_ENCODINGS.values()) | {"latin1", "cp1251", "cp1252"})
                raise InputError(f"data.encoding is '{label}', which is not known. {suggestion(str(label), names)}")

    def encoding_of(self, path: Path) -> str:
        return _value_for(self.encoding, path) or "utf-8"

    def quoting_of(self, path: Path) -> bool | None:
        return _value_for(self.quoting, path)


def by_pattern(setting: Value | Mapping[str, Value] | None) -> Mapping[str, Value]:
    if setting is None:
        return {}
    return setting if isinstance(setting, Mapping) else {"*": setting}


def fits(pattern: str, path: Path) -> bool:
    """Whether `pattern` is the file's path, or a glob for the end of it."""
    path = path.absolute()
    return pattern == str(path) or (bool(Path(pattern).parts) and path.match(pattern))


def _value_for(setting: Value | Mapping[str, Value] | None, path: Path) -> Value | None:
    return next((value for pattern, value in by_pattern(setting).items() if fits(pattern, path)), None)
