"""When the run ends, and how long its steps take."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Iterator

from ding_rlhf.distributed import ranks
from ding_rlhf.framework import Context, Middleware, OnlineRLContext, declare
from ding_rlhf.model import work


def stop_together(ctx: Context) -> None:
    """A step that watches the clock may ask to stop on one rank only."""
    ctx.is_last = any(ranks.gather(ctx.is_last))


def termination_checker(
    max_env_step: int | None = None, max_train_iter: int | None = None, stop_value: float | None = None
) -> Middleware:
    """Ends the run at so many answers or optimizer steps, or once `eval_value` has reached `stop_value`.

    Before the evaluator in the list, it lets that see the last iteration coming.
    """

    def check(ctx: OnlineRLContext) -> None:
        limits = (ctx.env_step, max_env_step), (ctx.train_iter, max_train_iter), (ctx.eval_value, stop_value)
        if any(value is not None and limit is not None and value >= limit for value, limit in limits):
            ctx.is_last = True

    @declare(name="termination_checker", on={"start": check})
    def step(ctx: OnlineRLContext) -> Iterator[None]:
        check(ctx)
        yield
        check(ctx)

    return step


def epoch_timer() -> Middleware:
    """Logs `time/<middleware>`, their sum less evaluation as `time/iter`, and speeds. Put it first in the list.

    A step's time includes its listeners'. Saving and logging follow an iteration's metrics, so they show in the next's.
    """

    @declare(name="epoch_timer")
    def step(ctx: Context) -> Iterator[None]:
        before = copy.deepcopy(work.totals)
        yield
        seconds = sum(ctx.timings.values()) - ctx.metrics.get("time/eval", 0.0)
        ctx.metrics["time/iter"] = seconds
        if "tokens/response" in ctx.metrics:
            ctx.metrics["tokens/per_second"] = ctx.metrics["tokens/response"] / seconds
        ctx.metrics |= {f"time/{name}": taken for name, taken in ctx.timings.items()}
        done = {name: total.since(before[name]) for name, total in work.totals.items()}
        ctx.metrics |= _speeds(done, sum(ctx.timings.values()))

    return step


def _speeds(done: dict[work.Phase, work.Work], seconds: float) -> dict[str, float]:
    """Over all ranks: a phase lasts as long as its slowest."""
    everyone = ranks.gather({name: (part.tokens, part.seconds, part.seconds_at_peak) for name, part in done.items()})
    speeds, at_limit = {}, 0.0
    for name in done:
        tokens, taken, needed = zip(*(rank[name] for rank in everyone), strict=True)
        at_limit += statistics.fmean(needed)
        if sum(tokens):
            speeds[f"tokens/per_second/{name}"] = sum(tokens) / max(taken)
            speeds[f"time/share_of_limit/{name}"] = statistics.fmean(needed) / max(taken)
    if mine := sum(part.seconds_at_peak for part in done.values()):
        speeds["time/limit_gflops"] = sum(part.flops.total() for part in done.values()) / mine / 1e9
    return speeds | ({"time/share_of_limit/iter": at_limit / seconds} if at_limit else {})
