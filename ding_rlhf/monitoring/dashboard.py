"""What the loggers for outside dashboards share: when they write, what they write, and that they may fail."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.distributed import ranks
from ding_rlhf.errors import InputError, describe
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.framework import Context, Task
from ding_rlhf.redaction import hide_secrets
from ding_rlhf.strict_json import plain

log = logging.getLogger(__name__)


class Entry(TypedDict):
    iteration: int
    metrics: dict[str, float]
    samples: dict[str, list[dict[str, Any]]]  # tables by name


class LoggerError(Exception):
    """Its text is ready for the user."""


class DashboardLogger(ABC):
    """Writes on rank 0, when an iteration is whole. Its first failure is said, and turns it off until the next run.

    It has no state in the checkpoint: what a dashboard lacks at a resume, it gets from metrics.jsonl.
    """

    reads = writes = ()
    __name__: str

    def __init__(self, folder: str | Path, samples: int, sample_freq: int) -> None:
        if samples < 0 or sample_freq < 0:
            raise InputError(f"{self.__name__}'s samples and sample_freq must be 0 or more.")
        self._folder, self._samples, self._sample_freq = Path(folder).expanduser().absolute(), samples, sample_freq
        self._has_failed = self._has_warned = self._has_finished = False

    def __call__(self, ctx: Context) -> None:  # noqa: B027
        """Nothing to do until the iteration is whole."""

    def attach(self, task: Task) -> None:
        if ranks.is_main():
            task.on("start", functools.partial(self._start, task))
            task.on("report", self._report)
            task.on("finish", lambda ctx: setattr(self, "_has_finished", True))
            task.on("exit", lambda ctx: self._guarded(lambda: self._close(ctx, self._has_finished)))

    def _start(self, task: Task, ctx: Context) -> None:
        self._has_failed = self._has_warned = self._has_finished = False
        earlier = _logged_entries(self._folder / "metrics.jsonl", ctx.iteration, with_notes=self._samples > 0)
        self._guarded(lambda: self._open(ctx, task.resuming or ctx.iteration > 0, earlier))

    def _report(self, ctx: Context) -> None:
        if not self._has_failed and (ctx.iteration or ctx.metrics):
            self._guarded(lambda: self._write(ctx, self._entry(ctx)))

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # whatever it is, training matters more
            self._has_failed = True
            self._say_once(str(error) if isinstance(error, LoggerError) else describe(error))

    def _say_once(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("%s has failed, which does not affect training. %s", self.__name__, cause)
        self._has_warned = True

    def _entry(self, ctx: Context) -> Entry:
        counters = {name: getattr(ctx, name) for name in ("env_step", "train_iter") if hasattr(ctx, name)}
        is_due = self._sample_freq and (ctx.iteration % self._sample_freq == 0 or ctx.is_last)
        batches = {
            "eval": getattr(ctx, "eval_data", None),
            "train": getattr(ctx, "train_data", None) if is_due else None,
        }
        samples = {
            f"samples/{name}": _sample_rows(batch, self._samples)
            for name, batch in batches.items()
            if isinstance(batch, EpisodeBatch) and len(batch) and self._samples
        }
        metrics = _numbers(counters | ctx.metrics)
        if self._samples:  # 0 asks for no tables at all
            samples |= _notes(metrics)
        return Entry(iteration=ctx.iteration, metrics=metrics, samples=samples)

    @abstractmethod
    def _open(self, ctx: Context, is_resumed: bool, earlier: Iterable[Entry]) -> None:
        """`earlier` has the iterations that are over, as far as metrics.jsonl has them."""

    @abstractmethod
    def _write(self, ctx: Context, entry: Entry) -> None: ...

    @abstractmethod
    def _close(self, ctx: Context, has_finished: bool) -> None:
        """Called however the run ends, even if `_open` failed or never ran."""


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """As in metrics.jsonl, but NaN for its null. Text and lists have no curve."""
    values = {name: math.nan if value is None else value for name, value in plain(metrics).items()}
    return {_encodable(name): value for name, value in values.items() if isinstance(value, int | float)}


def _notes(metrics: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """A curve cannot say that its prompts are trained on, so a table beside it does."""
    note = training_note(metrics, "eval/")
    return {"eval/note": [{"evaluation": note}]} if note else {}


def _logged_entries(path: Path, last: int, with_notes: bool) -> Iterator[Entry]:
    with contextlib.suppress(OSError, ValueError, KeyError), path.open("rb") as file:  # a kill may leave half a row
        for row in map(json.loads, file) if last else ():
            if (iteration := row.pop("iter")) > last:
                return
            yield Entry(iteration=iteration, metrics=_numbers(row), samples=_notes(row) if with_notes else {})


def _sample_rows(batch: EpisodeBatch, count: int) -> list[dict[str, Any]]:
    """Spread evenly over the batch, as neighbours answer one prompt."""
    count = min(count, len(batch))
    return [
        {
            "prompt": _as_text(batch.prompts[row]),
            "response": _as_text(batch.responses[row] if batch.turns is None else batch.turns[row]),
            "reward": None if batch.scores is None else plain(batch.scores[row]),
            "finish_reason": batch.finish_reasons[row],
        }
        for row in (place * len(batch) // count for place in range(count))
    ]


def _as_text(content: Any) -> str:
    if isinstance(content, str):
        return _encodable(hide_secrets(content))
    turns = []
    for message in plain(content):
        calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
        turns.append(f"{message['role']}: {message.get('content') or ''}{calls}")
    return _encodable(hide_secrets("\n".join(turns)))


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()
