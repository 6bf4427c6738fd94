"""Private copies of data files, so that a run keeps the rows that it began with whatever happens to their source."""

from __future__ import annotations

import io
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from ding_rlhf.errors import ResourceError

Snapshot = bytes | mmap.mmap
CHUNK = 2**22  # bytes that are read at a time


def take_snapshot(name: str, write: Callable[[IO[bytes]], object]) -> Snapshot:
    """Call `write` with a temporary file, and return what it wrote, memory-mapped. `name` names the data in errors.

    The file has no path, so it disappears when the process ends, even by a kill. A small snapshot is held in memory
    instead, so that many small files do not use up the file handles.
    """
    try:
        with tempfile.SpooledTemporaryFile(max_size=CHUNK) as file:
            write(file)
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            return file.read() if size <= CHUNK else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ResourceError(
            f"{name} cannot be copied to {tempfile.tempdir or 'a temporary folder'}: {error.strerror or error}. "
            "A run reads its own copy of the data. Make room there, or set TMPDIR to a folder that has room."
        ) from error


def snapshot_of(name: str, parts: Iterator[bytes]) -> Snapshot:
    """Return a snapshot of `parts` joined together."""

    def write(file: IO[bytes]) -> None:
        for part in parts:  # `writelines` may hold them all in memory before it moves to disk
            file.write(part)

    return take_snapshot(name, write)


def chunks(data: Snapshot, end: int | None = None) -> Iterator[bytes]:
    """Yield `data[:end]` in chunks, keeping only one of them in memory."""
    end = len(data) if end is None else end
    for start in range(0, end, CHUNK):
        yield data[start : min(start + CHUNK, end)]
        release_pages(data)


def release_pages(data: Snapshot) -> None:
    """Unmap the pages that a scan has touched, so that the process's memory does not grow to the file's size."""
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)
