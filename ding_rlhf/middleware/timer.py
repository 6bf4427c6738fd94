"""The step that reports how long each middleware takes, and how near the hardware's peak the run is."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Iterator

from ding_rlhf.distributed import ranks
from ding_rlhf.framework import Context, Middleware, declare
from ding_rlhf.model import work


def epoch_timer() -> Middleware:
    """Return the step that logs `time/<middleware>`, `time/iter` and the speeds. Put it first in the list.

    `time/iter` leaves out evaluation. A step's time includes that of its listeners. Saving and logging come after an
    iteration's metrics are written, so their time shows in the next iteration's.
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
    """Return each phase's tokens per second and share of the hardware's peak. It lasts as long as its slowest rank."""
    everyone = ranks.gather({name: (part.tokens, part.seconds, part.seconds_at_peak) for name, part in done.items()})
    speeds = {}
    total_at_peak = 0.0
    for name in done:
        tokens, taken, at_peak = zip(*(rank[name] for rank in everyone), strict=True)
        total_at_peak += statistics.fmean(at_peak)
        if sum(tokens):
            speeds[f"tokens/per_second/{name}"] = sum(tokens) / max(taken)
            speeds[f"time/share_of_limit/{name}"] = statistics.fmean(at_peak) / max(taken)
    own_at_peak = sum(part.seconds_at_peak for part in done.values())
    if own_at_peak:
        speeds["time/limit_gflops"] = sum(part.flops.total() for part in done.values()) / own_at_peak / 1e9
    if total_at_peak:
        speeds["time/share_of_limit/iter"] = total_at_peak / seconds
    return speeds
