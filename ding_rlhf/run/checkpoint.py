"""The checkpoint format: one folder for an iteration. docs/reference/run-folder.md describes it."""

from __future__ import annotations

import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ding_rlhf.atomic_files import atomic_folder
from ding_rlhf.errors import InputError, describe
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.saving import auto_class_of, write_trained
from ding_rlhf.policy.learner import Learner
from ding_rlhf.run import model_card, plain_state

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_SHARD_BYTES = 2**30  # bounds the memory that saving takes
_NAME = re.compile(r"iter_(\d+)")


class DamagedCheckpointError(InputError):
    pass


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.description = path / "description"  # a model folder without weights

    @classmethod
    def at(cls, folder: Path, iteration: int) -> Checkpoint:
        return cls(folder / f"iter_{iteration:06d}")

    @classmethod
    def all_in(cls, folder: Path) -> list[Checkpoint]:
        """Oldest first."""
        found = {int(match[1]): path for path in folder.glob("iter_*") if (match := _NAME.fullmatch(path.name))}
        return [cls(found[iteration]) for iteration in sorted(found)]

    @classmethod
    def latest_in(cls, folder: Path) -> Checkpoint | None:
        """The newest that is whole. If there are some but all are damaged, that is an error."""
        checkpoints = cls.all_in(folder)
        for checkpoint in reversed(checkpoints):
            try:
                checkpoint.verify()
            except DamagedCheckpointError as error:
                if checkpoint is checkpoints[0]:
                    raise DamagedCheckpointError(
                        f"{error} There is no whole one in {folder}, and nothing was changed. Put back a copy, or "
                        "start a new run."
                    ) from error
                log.warning("%s The one before it is tried.", error)
            else:
                return checkpoint
        return None

    @classmethod
    def find(cls, path: Path) -> Checkpoint:
        """`path` is a checkpoint, or a run folder or its ckpt/, which mean the latest."""
        if (path / "manifest.json").exists() or (path / "state.pt").exists():
            return cls(path)
        if found := cls.latest_in(path / "ckpt") or cls.latest_in(path):
            return found
        raise InputError(f"There is no checkpoint in {path}." if path.exists() else f"{path} does not exist.")

    def write(
        self, tensors: Iterable[tuple[str, Tensor]], state: Mapping[str, Any], describe_model: Callable[[Path], None]
    ) -> None:
        with atomic_folder(self.path) as draft:
            (draft / "state.pt").write_bytes(plain_state.dumps(state))
            describe_model(draft / self.description.name)
            for number, shard in enumerate(_shards(tensors), 1):
                save_file(shard, draft / f"tensors-{number:05d}.safetensors")
            files = {f.relative_to(draft).as_posix(): _checksum(f) for f in sorted(draft.rglob("*")) if f.is_file()}
            manifest = {"format_version": FORMAT_VERSION, "crc32": files}
            (draft / "manifest.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    def verify(self) -> None:
        try:
            manifest = json.loads((self.path / "manifest.json").read_text(encoding="utf-8"))
            newer = manifest["format_version"] > FORMAT_VERSION
            changed = [] if newer else [n for n, crc in manifest["crc32"].items() if _checksum(self.path / n) != crc]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"The checkpoint {self.path} is damaged ({describe(error)}).") from error
        if newer:
            raise InputError(
                f"The checkpoint {self.path} has format {manifest['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade ding_rlhf."
            )
        if changed:
            raise DamagedCheckpointError(f"The checkpoint {self.path} is damaged: {changed[0]} fails its checksum.")

    def state(self) -> dict[str, Any]:
        """All but the tensors."""
        return dict(plain_state.loads((self.path / "state.pt").read_bytes(), f"The checkpoint {self.path}"))

    def restore(self, learner: Learner) -> dict[str, Any]:
        """Load the learner's part, and return the whole state."""
        state = self.state()
        learner.load_state_dict(state["policy"])
        shapes = {name: shard.get_slice(name).get_shape() for name, shard in self._entries()}
        learner.load_tensors(shapes, self.tensors())
        return state

    def _entries(self) -> Iterator[tuple[str, Any]]:
        for file in sorted(self.path.glob("tensors-*.safetensors")):
            with safe_open(file, "pt") as shard:
                yield from ((name, shard) for name in list(shard.keys()))

    def tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        return ((name, shard.get_tensor(name)) for name, shard in self._entries() if name.startswith(prefix))


def trained_rows(state: Mapping[str, Any]) -> int | None:
    """The number of training rows, which is all that a checkpoint of release 0.2.0 or earlier tells of its data."""
    counts = (state["middleware"].get(name, {}).get("rows") for name in ("ChatCollector", "example_fetcher"))
    return next(filter(None, counts), None)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def export_checkpoint(checkpoint: Checkpoint, folder: Path, trust_remote_code: bool = False) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Give a new or empty folder.")
    checkpoint.verify()
    source = ModelSource(checkpoint.description, trust_remote_code)
    skeleton = source.skeleton(auto_class_of(source.config.architectures[0]))
    tensors = (*checkpoint.tensors("weight/actor.hf."), *checkpoint.tensors("weight/scorer.hf."))
    weights = {name.partition(".hf.")[2]: tensor for name, tensor in tensors}

    def describe(draft: Path) -> None:
        shutil.copytree(checkpoint.description, draft, dirs_exist_ok=True)
        if not (checkpoint.description / model_card.FILE).exists():  # from before checkpoints held one
            model_card.ModelCard().write(draft)

    try:
        write_trained(skeleton, weights, describe, folder.resolve(), trust_remote_code)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from error
