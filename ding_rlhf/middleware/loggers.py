"""The run folder's logs. They are written when an iteration is whole, wherever they stand in the list."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ding_rlhf import defaults
from ding_rlhf.atomic_files import report_full_disk, write_json
from ding_rlhf.distributed import ranks
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Context, Middleware, OnlineRLContext, Task, declare
from ding_rlhf.run.evaluation import write_evaluation
from ding_rlhf.run.rollouts import rollouts
from ding_rlhf.strict_json import json_line

log = logging.getLogger(__name__)


class _JsonLines:
    """A checkpoint keeps the file's length, and a resume cuts it back to that, so each row is there once."""

    reads = writes = ()

    def __init__(self, name: str, path: Path, records: Callable[[Any], Iterable[Mapping[str, Any]]]) -> None:
        self.__name__, self._path, self._records = name, path, records
        self._length, self._is_known = 0, False

    def attach(self, task: Task) -> None:
        if ranks.is_main():
            task.on("restore", lambda ctx: self._take_over(task))
            task.on("start", self._rewind)
            task.on("report", self._write)

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _take_over(self, task: Task) -> None:
        task.lock(self._path.parent)
        if self._size() and not self._length and not task.resuming:
            raise InputError(f"{self._path} holds an earlier run. Resume that, or choose another folder.")

    def _rewind(self, ctx: Context) -> None:
        if not self._is_known and ctx.iteration and self._size():  # it was off when the checkpoint was saved
            self._length = _length_up_to(self._path, ctx.iteration)
        self._is_known = True
        if self._size() < self._length:
            log.warning("%s is shorter than when the checkpoint was saved, so some of its rows are gone.", self._path)
            self._length = self._path.read_bytes().rfind(b"\n") + 1 if self._path.exists() else 0
        with self._appending() as file:
            file.truncate(self._length)

    @contextlib.contextmanager
    def _appending(self) -> Iterator[BinaryIO]:
        try:
            with report_full_disk(self._path), self._path.open("ab") as file:
                yield file
        except BaseException:
            with contextlib.suppress(OSError):
                os.truncate(self._path, self._length)  # no half row stays
            raise

    def _write(self, ctx: Context) -> None:
        rows = "".join(map(json_line, self._records(ctx))).encode()
        with self._appending() as file:
            file.write(rows)
        self._length += len(rows)

    def __call__(self, ctx: Context) -> None:
        """Nothing to do until the iteration is whole."""

    def state_dict(self) -> dict[str, int]:
        if self._length:  # the rows must reach the disk before a checkpoint that counts them
            with self._appending() as file:
                os.fsync(file.fileno())
        return {"length": self._length}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._length, self._is_known = state["length"], True


def _length_up_to(path: Path, iteration: int) -> int:
    length = 0
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):  # what we cannot read is not ours to cut
                if not line.endswith(b"\n") or json.loads(line)["iter"] > iteration:
                    break
            length += len(line)
    return length


def metrics_logger(folder: str | Path) -> Middleware:
    """Writes `ctx.metrics` to metrics.jsonl."""

    def records(ctx: Context) -> list[dict[str, Any]]:
        counters = {name: getattr(ctx, name) for name in ("env_step", "train_iter") if hasattr(ctx, name)}
        return [{"iter": ctx.iteration, **counters, **ctx.metrics}] if ctx.iteration or ctx.metrics else []

    return _JsonLines("metrics_logger", Path(folder) / "metrics.jsonl", records)


def rollout_logger(folder: str | Path, tokenizer: Any = None) -> Middleware:
    """Writes every answer to rollouts.jsonl; with the actor's `tokenizer`, each token's text too."""

    def records(ctx: OnlineRLContext) -> list[dict[str, Any]]:
        batches = [batch for batch in (ctx.train_data, ctx.left_out_data) if batch is not None]
        return [record for batch in batches for record in rollouts(batch, ctx.iteration, tokenizer)]

    return _JsonLines("rollout_logger", Path(folder) / "rollouts.jsonl", records)


def eval_logger(folder: str | Path, pass_score: float = defaults.PASS_SCORE) -> Middleware:
    """Writes the latest evaluation to eval/, and keeps the answers from before training there."""
    target = Path(folder) / "eval"

    def report(ctx: OnlineRLContext) -> None:
        if "time/eval" not in ctx.metrics or not ranks.is_main():
            return
        metrics = {key.removeprefix("eval/"): value for key, value in ctx.metrics.items() if key.startswith("eval/")}
        samples, _ = write_evaluation(target, ctx.eval_data, {"iter": ctx.iteration, **metrics}, pass_score)
        if samples and ctx.iteration == 0:
            write_json(target / "samples_before.json", samples)

    return declare(name="eval_logger", on={"report": report})(lambda ctx: None)
