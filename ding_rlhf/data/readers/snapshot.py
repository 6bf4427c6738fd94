"""Private copies of data, so that a run keeps the rows that it began with whatever happens to their source."""

from __future__ import annotations

import io
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from ding_rlhf.errors import ResourceError

Bytes = bytes | mmap.mmap
CHUNK = 2**22


@contextmanager
def private_file(name: str) -> Iterator[IO[bytes]]:
    """A file to copy the data `name` into. It has no path, so it goes when the process ends, even by a kill."""
    try:
        with tempfile.SpooledTemporaryFile(max_size=CHUNK) as file:
            yield file
    except OSError as error:
        raise ResourceError(
            f"{name} cannot be copied to {tempfile.tempdir or 'a temporary folder'}: {error.strerror or error}. "
            "A run reads its own copy of the data. Make room there, or set TMPDIR to a folder that has room."
        ) from error


def mapped(file: IO[bytes]) -> Bytes:
    """The content of a private file. A small one is loaded, so that many do not use up the file handles."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return file.read() if size <= CHUNK else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def snapshot(name: str, parts: Iterable[bytes]) -> Bytes:
    """The parts joined together, in a private file."""
    with private_file(name) as file:
        for part in parts:
            file.write(part)
        return mapped(file)


def chunks(data: Bytes, end: int | None = None) -> Iterator[bytes]:
    end = len(data) if end is None else end
    for start in range(0, end, CHUNK):
        yield data[start : min(start + CHUNK, end)]
        release(data)


def release(data: Bytes) -> None:
    """Give back the pages that a scan has touched."""
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)


def copied(value: Any, depth: int, copies: dict[int, Any]) -> Any:
    """A copy of the dicts and lists in a row, to `depth` levels. Other objects reach reward functions as they are.

    `copies` holds those made so far, by the identity of the original, since a row may hold itself.
    """
    if type(value) not in (dict, list) or not depth:
        return value
    if id(value) not in copies:
        copy = copies[id(value)] = value.copy()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) in (dict, list):
                copy[key] = copied(item, depth - 1, copies)
    return copies[id(value)]
