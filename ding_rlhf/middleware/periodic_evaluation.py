"""When a run evaluates, and which of its models is the best."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ding_rlhf.framework import Middleware, OnlineRLContext, declare
from ding_rlhf.middleware.control import stop_together


def periodic_evaluator(
    measure: Callable[[OnlineRLContext], tuple[dict[str, float], float | None]],
    freq: int,
    name: str,
    made_of: Mapping[str, Any] | None = None,
) -> Middleware:
    """`measure` gives metrics, and the value that is higher for a better model. `freq` 0 turns evaluation off.

    `made_of` names the data and the reward behind that value, so that a resume notices when they have changed.
    """
    state = {"best": -math.inf}

    def run(ctx: OnlineRLContext) -> None:
        began = perf_counter()
        metrics, ctx.eval_value = measure(ctx)
        if ctx.eval_value is not None and ctx.eval_value > state["best"]:
            state["best"], ctx.best_iteration = ctx.eval_value, ctx.iteration
        ctx.metrics |= {f"eval/{key}": value for key, value in metrics.items()}
        ctx.metrics["time/eval"] = perf_counter() - began

    def before_training(ctx: OnlineRLContext) -> None:
        if freq and ctx.iteration == 0:
            run(ctx)

    def rescore(ctx: OnlineRLContext, choose: Callable[[Callable[[], float | None]], float]) -> None:
        if freq:  # on a copy of the context, since these are no iteration's evaluations
            state["best"] = choose(lambda: measure(copy.copy(ctx))[1])

    events: dict[str, Callable[..., Any]] = {
        "start": before_training,
        "rescore": rescore,
        "made_of": lambda parts: parts.update(made_of or {}),
    }

    @declare(writes=["eval_data"], name=name, state=state, on=events)
    def step(ctx: OnlineRLContext) -> None:
        ctx.eval_data = None
        stop_together(ctx)
        if freq and (ctx.iteration % freq == 0 or ctx.is_last):
            run(ctx)

    return step
