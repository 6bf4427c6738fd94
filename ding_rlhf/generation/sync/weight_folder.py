"""The shared folder from which inference servers load weights. It holds one version for each live run."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError
from torch import Tensor

from ding_rlhf.errors import InputError
from ding_rlhf.generation.servers.verification import LABEL_PREFIX, Vocabulary
from ding_rlhf.generation.sync.gguf_writer import write_gguf
from ding_rlhf.model.saving import write_trained

_LOCK_FILE = re.compile(rf"\.({LABEL_PREFIX}[0-9a-f]{{8}})\.lock")


class WeightFolder:
    """Writes versions of `model`'s weights as Hugging Face folders or GGUF files, and deletes them when collected.

    A run's files share a random prefix, for which it holds a lock. Files whose lock is free are from a killed run, and
    are deleted when the next run starts. No other files are touched.
    """

    def __init__(
        self, path: str | os.PathLike[str], model: Any, dtype: torch.dtype, vocabulary: Vocabulary, as_gguf: bool
    ) -> None:
        self._path, self._as_gguf = Path(os.path.abspath(os.path.expanduser(path))), as_gguf
        self._vocabulary, self._config = vocabulary, copy.deepcopy(model.config)
        self._config.architectures, self._config.dtype = [type(model).__name__], dtype
        with torch.device("meta"):  # `write` may run on another thread, which must not touch the model itself
            self._skeleton = type(model)(copy.deepcopy(self._config))
        self._prefix, self._writes = f"{LABEL_PREFIX}{secrets.token_hex(4)}", 0
        with self._explain_errors():
            self._path.mkdir(parents=True, exist_ok=True)
            for match in filter(None, map(_LOCK_FILE.fullmatch, os.listdir(self._path))):
                with contextlib.suppress(filelock.Timeout, PermissionError):
                    _clean_up(self._path, match[1], _lock(self._path, match[1]))
            weakref.finalize(self, _clean_up, self._path, self._prefix, _lock(self._path, self._prefix))

    def write(self, weights: Mapping[str, Tensor], version: int) -> Path:
        """Write weights under a name that was never used before, delete the previous version, and return the path."""
        self._writes += 1
        path = self._path / f"{self._prefix}-{self._writes}-step-{version}{'.gguf' if self._as_gguf else ''}"
        with self._explain_errors():
            if self._as_gguf:
                write_gguf(self._config, weights, self._vocabulary, path)
            else:
                write_trained(self._skeleton, weights, self._config.save_pretrained, path, trust_remote_code=False)
        _delete_versions(self._path, self._prefix, keep=path)
        return path

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot write the servers' weights to {self._path}: {cause}.") from error


def _lock(folder: Path, prefix: str) -> filelock.BaseFileLock:
    """Take a run's lock, or raise `filelock.Timeout` if that run is alive."""
    lock = filelock.FileLock(folder / f".{prefix}.lock", thread_local=False)
    lock.acquire(blocking=False)
    return lock


def _delete_versions(folder: Path, prefix: str, keep: Path | None = None) -> None:
    for path in [*folder.glob(f"{prefix}-*"), *folder.glob(f".{prefix}-*")]:
        if path == keep:
            continue
        with contextlib.suppress(OSError):  # a network file system keeps what a server has open; we try again later
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _clean_up(folder: Path, prefix: str, lock: filelock.BaseFileLock) -> None:
    _delete_versions(folder, prefix)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)
