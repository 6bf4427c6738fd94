"""The folder through which weights reach the servers. It holds one version of each run that is alive."""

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
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import LABEL_PREFIX
from ding_rlhf.generation.sync.gguf_writer import write_gguf
from ding_rlhf.model.saving import write_trained

_LOCK = re.compile(rf"\.({LABEL_PREFIX}[0-9a-f]{{8}})\.lock")


class WeightFolder:
    """Its files go when it does. Those of a run that was killed go when the next run starts; no others are touched."""

    def __init__(
        self, path: str | os.PathLike[str], model: Any, dtype: torch.dtype, vocabulary: Vocabulary, as_gguf: bool
    ) -> None:
        self._path, self._as_gguf = Path(os.path.abspath(os.path.expanduser(path))), as_gguf
        self._vocabulary, self._config = vocabulary, copy.deepcopy(model.config)
        self._config.architectures, self._config.dtype = [type(model).__name__], dtype
        with torch.device("meta"):  # the model itself is not ours to touch from another thread
            self._skeleton = type(model)(copy.deepcopy(self._config))
        self._owner, self._written = f"{LABEL_PREFIX}{secrets.token_hex(4)}", 0
        with self._writing():
            self._path.mkdir(parents=True, exist_ok=True)
            for found in filter(None, map(_LOCK.fullmatch, os.listdir(self._path))):
                with contextlib.suppress(filelock.Timeout, PermissionError):
                    _clear(self._path, found[1], _locked(self._path, found[1]))
            weakref.finalize(self, _clear, self._path, self._owner, _locked(self._path, self._owner))

    def write(self, weights: Mapping[str, Tensor], version: int) -> Path:
        """Under a name that no other weights have had. The version before is removed."""
        self._written += 1
        path = self._path / f"{self._owner}-{self._written}-step-{version}{'.gguf' * self._as_gguf}"
        with self._writing():
            if self._as_gguf:
                write_gguf(self._config, weights, self._vocabulary, path)
            else:
                write_trained(self._skeleton, weights, self._config.save_pretrained, path, trust_remote_code=False)
        _remove(self._path, self._owner, but=path)
        return path

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot write the servers' weights to {self._path}: {cause}.") from error


def _locked(folder: Path, owner: str) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder / f".{owner}.lock", thread_local=False)
    lock.acquire(blocking=False)
    return lock


def _remove(folder: Path, owner: str, but: Path | None = None) -> None:
    for path in {*folder.glob(f"{owner}-*"), *folder.glob(f".{owner}-*")} - {but}:
        assert path is not None
        with contextlib.suppress(OSError):  # a network file system keeps what a server has open; next time, then
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _clear(folder: Path, owner: str, lock: filelock.BaseFileLock) -> None:
    _remove(folder, owner)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)
