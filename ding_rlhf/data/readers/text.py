"""Opening files, and decoding them: as UTF-8, unless a byte-order mark or a given encoding says otherwise."""

from __future__ import annotations

import errno
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from ding_rlhf.data.readers.snapshot import CHUNK
from ding_rlhf.errors import InputError, ResourceError

Stream = io.BufferedReader | gzip.GzipFile
_MACHINE_FAULTS = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def read_text(path: Path) -> str:
    """The text of a config, template or other small file, with Unix line ends."""
    with opened(path) as file:
        return "".join(decoded(path, file, "utf-8", "Save the file as UTF-8."))


@contextmanager
def opened(path: Path) -> Iterator[Stream]:
    """The file, unzipped if it is gzipped. A file that is written to before the block ends is refused."""
    with reading(path), path.open("rb") as file:
        before = os.fstat(file.fileno())
        try:
            stream: Stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            if stream.peek(23).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
            yield stream
        finally:  # after an error too, since a half-written file looks broken
            after = os.fstat(file.fileno())
            if stat.S_ISREG(after.st_mode) and (before.st_size, before.st_mtime_ns) != (
                after.st_size,
                after.st_mtime_ns,
            ):
                raise ResourceError(f"{path} changed while it was being read. Start again once it is written.")


def parts_of(path: Path, file: Stream) -> Iterator[bytes]:
    """The rest of an opened file, in chunks."""
    with reading(path):
        while part := file.read(CHUNK):
            yield part


def decoded(path: Path, file: Stream, encoding: str, advice: str) -> Iterator[str]:
    """The file's text in chunks, with Unix line ends. `advice` ends the error for bytes that do not decode."""
    decoder = webencodings.IncrementalDecoder(encoding, errors="strict")
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    row = 1
    try:
        for number, part in enumerate(parts_of(path, file)):
            text = lines.decode(part)
            # Wide characters can pass for valid UTF-8, but then a NUL stands beside each line end.
            if number == 0 and "\0" in text[: text.find("\n") + 2 if "\n" in text else None]:
                cause = f"it holds NUL characters, so it is not {decoder.encoding.name.upper()} text."
                raise InputError(f"{path}, row 1: {cause} {advice}")
            row += text.count("\n")
            yield text
        yield lines.decode(b"", final=True)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        row += max(before.count(webencodings.encode(end, decoder.encoding)) for end in "\n\r")
        raise InputError(
            f"{path}, row {row}: the bytes are not {decoder.encoding.name.upper()} text. {advice}"
        ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into an error that names it."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        kind = ResourceError if getattr(error, "errno", None) in _MACHINE_FAULTS else InputError
        raise kind(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
