"""`progress_bar`: the step that shows a run's progress and headline metrics on stderr."""

from __future__ import annotations

import datetime
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ding_rlhf.distributed import ranks
from ding_rlhf.errors import check_at_least
from ding_rlhf.evaluation.summary import training_note
from ding_rlhf.framework import Context, Middleware, declare

_LABELS = {"reward/mean": "reward", "kl/mean": "KL", "length/mean": "length", "loss": "loss", "accuracy": "accuracy"}
_LABELS |= {f"eval/{key}": f"eval {label}" for key, label in _LABELS.items() if label != "length"}


def progress_bar(every: int = 1) -> Middleware:
    """Show a bar on a terminal, and elsewhere a line `every` so many iterations. An evaluation always gets a line."""
    check_at_least(1, every=every)
    display = _Display(every)
    listeners = {"start": display.start, "report": display.report, "exit": display.stop}
    return declare(name="progress_bar", on=listeners)(lambda ctx: None)


class _Display:
    def __init__(self, every: int) -> None:
        self._every, self._console = every, Console(stderr=True, highlight=False, markup=False)
        self._bar: Progress | None = None
        self._start_time, self._start_iteration = 0.0, 0

    def start(self, ctx: Context) -> None:
        self._start_time, self._start_iteration = monotonic(), ctx.iteration
        if ranks.is_main() and self._console.is_terminal:
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task("", total=ctx.last_iteration, completed=ctx.iteration)
            self._bar.start()

    def report(self, ctx: Context) -> None:
        if ctx.iteration == self._start_iteration:  # the evaluation before training does not count toward the pace
            self._start_time = monotonic()
        line = self._format_line(ctx)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=ctx.iteration, description=line)
        is_due = self._bar is None and ctx.iteration > 0 and ctx.iteration % self._every == 0
        if ranks.is_main() and (is_due or "time/eval" in ctx.metrics or (ctx.is_last and ctx.metrics)):
            self._console.print(line, soft_wrap=True)

    def stop(self, ctx: Context) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _format_line(self, ctx: Context) -> str:
        line = f"iter {ctx.iteration}/{ctx.last_iteration}" if ctx.last_iteration else f"iter {ctx.iteration}"
        line += "".join(f"  {label} {ctx.metrics[key]:.3g}" for key, label in _LABELS.items() if key in ctx.metrics)
        if note := training_note(ctx.metrics, "eval/"):
            line += f" (eval: {note})"
        done = ctx.iteration - self._start_iteration
        if done and ctx.last_iteration and not ctx.is_last:
            seconds = (monotonic() - self._start_time) / done * (ctx.last_iteration - ctx.iteration)
            line += f"  {datetime.timedelta(seconds=round(seconds))} left"
        return line
