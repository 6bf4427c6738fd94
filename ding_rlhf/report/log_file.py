"""A JSON Lines log that a run may still be writing."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ding_rlhf.errors import InputError, describe


class Place(NamedTuple):
    line: int
    offset: int


class LogFile:
    """It is read and not mapped, since a resume may cut it short meanwhile."""

    def __init__(self, path: Path, notes: list[str]) -> None:
        self.path, self._notes = path, notes

    @contextmanager
    def _opened(self, buffer: int = -1) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb", buffering=buffer) as file:
                yield file
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}.") from error

    def lines(self) -> Iterator[tuple[Place, bytes]]:
        """Without blank ones, and without a last one that is only half written."""
        offset = 0
        with self._opened(buffer=2**20) as file:
            for number, line in enumerate(file, 1):
                place, offset = Place(number, offset), offset + len(line)
                if _is_half_written(line):
                    self._notes.append(f"Line {number} of {self.path.name} is only half written, and is left out.")
                    return
                if not line.isspace():
                    yield place, line

    def parse(self, place: Place, line: bytes) -> dict[str, Any]:
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except json.JSONDecodeError as error:
            raise self.damaged(place, f"it is not JSON ({error.msg}: character {error.pos + 1})") from error
        except (ValueError, RecursionError) as error:
            raise self.damaged(place, f"it is not JSON ({describe(error)})") from error
        if not isinstance(record, dict) or type(record.get("iter")) is not int or not 0 <= record["iter"] < 2**53:
            raise self.damaged(place, "it must be an object with a whole number as 'iter'")
        return record

    def read(self, place: Place) -> dict[str, Any]:
        with self._opened() as file:
            file.seek(place.offset)
            return self.parse(place, file.readline())

    def damaged(self, place: Place, cause: str) -> InputError:
        return InputError(f"{self.path}, line {place.line}: {cause}.")


def _is_half_written(line: bytes) -> bool:
    """The start of a record, or the zeros that a power cut leaves in its place. Not whole records with other ends."""
    if line.endswith(b"\n") or not line.startswith((b"{", b"\0")) or b"\r" in line:
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False
