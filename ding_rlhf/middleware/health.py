from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping

from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.framework import Context, Middleware, declare

log = logging.getLogger(__name__)

SIGNS: dict[str, tuple[Callable[[Mapping[str, float]], bool], str]] = {
    "truncation": (
        lambda metrics: metrics.get("length/truncated", 0) >= 0.9,
        "nine answers in ten were cut off at max_new_tokens. Raise it, or check the model's stop ids",
    ),
    "flat_reward": (
        lambda metrics: metrics.get("reward/std") == 0 or metrics.get("reward/flat_groups") == 1,
        "the answers to each prompt got the same reward, so there is nothing to learn from. Check the reward",
    ),
    "overlong": (
        lambda metrics: metrics.get("data/cut", 0) > metrics.get("data/rows", 0) / 2,
        "most prompts were cut. Raise data.max_prompt_tokens, or lower max_new_tokens to leave them room",
    ),
    "sampler_gap": (
        lambda metrics: metrics.get("policy/sampler_gap", 0) > 0.2,
        "the sampler's log-probs were far from the learner's. Try precision: fp32, or model.path: plain",
    ),
    "tool_faults": (
        lambda metrics: metrics.get("env/tool_faults", 0) > 0.9 * metrics.get("env/tool_calls", 0),
        "nine tool calls in ten failed. The metrics under env/tool_faults/ say how",
    ),
    "no_tool_use": (
        lambda metrics: metrics.get("env/tool_calls") == 0,
        "the model called no tool. Check env.parser and max_new_tokens, or teach it the form of a call by SFT",
    ),
    "unscored": (
        lambda metrics: "reward/unscored" in metrics and "reward/mean" not in metrics,
        "the reward was None for every answer, so nothing was trained",
    ),
}


def health_check(patience: int = 3, ignore: Collection[str] = ()) -> Middleware:
    """Warns when a sign that the run is learning nothing has lasted `patience` iterations."""
    for name in set(ignore) - SIGNS.keys():
        raise InputError(f"There is no warning named '{name}'. {suggestion(name, SIGNS)}")
    streaks = dict.fromkeys(SIGNS, 0)

    def report(ctx: Context) -> None:
        for name, (shows, advice) in SIGNS.items():
            streaks[name] = streaks[name] + 1 if shows(ctx.metrics) else 0
            if streaks[name] == patience and name not in ignore:
                log.warning("For %d iterations, %s.", patience, advice)

    return declare(name="health_check", state=streaks, on={"report": report})(lambda ctx: None)
