from __future__ import annotations

import datetime
from collections.abc import Mapping
from time import monotonic

import rich.progress
from rich.console import Console

from ding_rlhf.distributed import ranks
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.framework import Context, Middleware, Task

_SHOWN = {"reward/mean": "reward", "kl/mean": "KL", "length/mean": "length", "loss": "loss", "accuracy": "accuracy"}
_SHOWN |= {f"eval/{key}": f"eval {label}" for key, label in _SHOWN.items() if label != "length"}


def progress_bar(every: int = 1) -> Middleware:
    """A bar on a terminal; elsewhere a line `every` so many iterations. An evaluation always gets a line."""
    return _Display(every)


def _figures(metrics: Mapping[str, float]) -> str:
    figures = "  ".join(f"{label} {metrics[key]:.3g}" for key, label in _SHOWN.items() if key in metrics)
    note = training_note(metrics, "eval/")
    return f"{figures} (eval: {note})" if note else figures


class _Display:
    __name__ = "progress_bar"
    reads = writes = ()

    def __init__(self, every: int) -> None:
        self.every, self._console = every, Console(stderr=True, highlight=False, markup=False)
        self._bar: rich.progress.Progress | None = None
        self._began, self._first = 0.0, 0

    def attach(self, task: Task) -> None:
        if ranks.is_main():
            for event, listener in (("start", self.start), ("report", self.report), ("exit", self.stop)):
                task.on(event, listener)

    def __call__(self, ctx: Context) -> None:
        """Nothing to do until the iteration is whole."""

    def start(self, ctx: Context) -> None:
        self._began, self._first = monotonic(), ctx.iteration
        if self._console.is_terminal:
            columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
            self._bar = rich.progress.Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task("", total=ctx.last_iteration, completed=ctx.iteration)
            self._bar.start()

    def report(self, ctx: Context) -> None:
        place = f"iter {ctx.iteration}" + (f"/{ctx.last_iteration}" if ctx.last_iteration else "")
        line = "  ".join(filter(None, [place, _figures(ctx.metrics), self._time_left(ctx)]))
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=ctx.iteration, description=line)
        is_due = self._bar is None and ctx.iteration > 0 and ctx.iteration % self.every == 0
        if is_due or "time/eval" in ctx.metrics or (ctx.is_last and ctx.metrics):
            self._console.print(line, soft_wrap=True)

    def _time_left(self, ctx: Context) -> str:
        if ctx.iteration == self._first:
            self._began = monotonic()
        if not ctx.last_iteration or ctx.is_last or ctx.iteration == self._first:
            return ""
        pace = (monotonic() - self._began) / (ctx.iteration - self._first)
        return f"{datetime.timedelta(seconds=round(pace * (ctx.last_iteration - ctx.iteration)))} left"

    def stop(self, ctx: Context) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
