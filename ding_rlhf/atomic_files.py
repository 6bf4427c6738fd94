"""Files and folders that are whole or absent, whenever the process or the machine stops, or the disk fills up."""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ding_rlhf.errors import InputError, ResourceError, RunError

_LOCK = ".lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFullError(OSError, ResourceError):
    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.errno = number


@contextmanager
def report_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        # safetensors, tokenizers and shutil give the system's error only as text, in exceptions of their own.
        found = re.search(r"\(os error (\d+)\)|\[Errno (\d+)\]", str(error))
        if not found or (number := int(found[1] or found[2])) not in _NO_ROOM:
            raise
        raise DiskFullError(f"There is no room to write {path} ({os.strerror(number)}).", number) from error


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    try:
        with report_full_disk(folder):
            yield
    except DiskFullError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write to the run folder {folder} (exp_name): {error.strerror or error}.") from error


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """The system frees the lock when the process ends, however it ends."""
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {folder}, or evaluating or measuring there.") from None
    try:
        yield
    finally:
        lock.release()


def check_unlocked(folder: Path) -> None:
    """It makes no file, and keeps no lock."""
    if os.path.exists(folder / _LOCK):
        with lock_folder(folder):
            pass


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def sync(path: Path) -> None:
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, text: str, encoding: str = "utf-8") -> None:
    draft = _sibling(path, "partial")
    try:
        with report_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding=encoding, errors="backslashreplace", newline="")
            sync(draft)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that takes the place of `path` once it is written and synced."""
    recover(path)
    draft = _sibling(path, "partial")
    try:
        with report_full_disk(path):
            draft.mkdir(parents=True)
            yield draft
            for written in [*draft.rglob("*"), draft]:
                if written.is_file():  # safetensors makes its files private, whatever the umask
                    written.chmod(draft.stat().st_mode & 0o666)
                sync(written)
            if path.exists():
                path.rename(_sibling(path, "replaced"))
            draft.rename(path)
            sync(path.parent)
    finally:
        recover(path)


def remove_folder(path: Path) -> None:
    """Renamed first, so that a half-deleted folder never passes for a whole one."""
    shutil.rmtree(path.rename(_sibling(path, "partial")))


def recover(path: Path) -> None:
    """Clear away what a write of the folder `path` left when it was cut off."""
    draft, old = _sibling(path, "partial"), _sibling(path, "replaced")
    if old.exists() and not path.exists():
        old.rename(path)
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, ensure_ascii=False, indent=1) + "\n")
