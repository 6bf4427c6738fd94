"""Opening and decoding files."""

from __future__ import annotations

import errno
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import webencodings  # type: ignore[import-untyped]  # type: ignore[import-untyped]

from ding_rlhf.data.readers.snapshot import CHUNK
from ding_rlhf.errors import InputError, ResourceError, suggestion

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
