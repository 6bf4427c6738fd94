"""Samples summed up by data source. The prompt is the unit, since answers to one prompt are not independent."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ding_rlhf import defaults
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation.statistics import best_at_k, pass_at_k, student_interval, wilson_interval

Samples = Sequence[Mapping[str, Any]]  # as in samples.json
_Item = TypeVar("_Item")


class _Prompt(NamedTuple):
    source: str
    text: str
    repeat: int  # earlier rows with the same source and text


def source_name(value: Any) -> str:
    return "default" if value is None or value == "" else str(value)


def summarize(samples: Samples, pass_score: float = defaults.PASS_SCORE) -> dict[str, Any]:
    """mean@N, pass@k and best@k with their intervals, "overall" and for each of the "data_sources"."""

    def summary(groups: list[list[float | None]]) -> dict[str, Any]:
        scores, most = [score for group in groups for score in group], max(map(len, groups))
        is_binary = set(scores) <= {0, 1, None}
        measures = [_measures(group, most, pass_score) for group in groups]
        found: dict[str, Any] = {"prompts": len(groups), "answers": len(scores), "unscored": scores.count(None)}
        for name in _names(most):
            interval = wilson_interval if is_binary or name.startswith("pass") else student_interval
            values = [measured[name] for measured in measures if name in measured]
            found[f"mean@{most}" if name == "mean" else name] = _estimate(values, interval)
        return found

    return {"pass_score": pass_score, **_by_source(_scores_by_prompt(samples), summary)}


def paired_difference(first: Samples, second: Samples, pass_score: float = defaults.PASS_SCORE) -> dict[str, Any]:
    """Second less first, prompt by prompt, so that what makes a prompt hard for both drops out of the interval."""
    before, after = _scores_by_prompt(first), _scores_by_prompt(second)
    pairs = {prompt: (scores, after[prompt]) for prompt, scores in before.items() if prompt in after}
    if not pairs:
        raise InputError(
            "The two evaluations have no prompt in common. Give both the same data.eval, and the same seed if an env "
            "writes the prompts."
        )

    def difference(paired: list[tuple[list[float | None], list[float | None]]]) -> dict[str, Any]:
        most = min(max(map(len, side)) for side in zip(*paired, strict=True))
        measures = [[_measures(group, most, pass_score) for group in pair] for pair in paired]
        found: dict[str, Any] = {"prompts": len(paired)}
        for name in _names(most):
            both = [(a[name], b[name]) for a, b in measures if name in a and name in b]
            found[name] = {
                "first": fmean(a for a, _ in both) if both else None,
                "second": fmean(b for _, b in both) if both else None,
                **_estimate([b - a for a, b in both], student_interval),
            }
        return found

    unpaired = {"first": len(before) - len(pairs), "second": len(after) - len(pairs)}
    return {"pass_score": pass_score, "unpaired": unpaired, **_by_source(pairs, difference)}


def _scores_by_prompt(samples: Samples) -> dict[_Prompt, list[float | None]]:
    if not samples:
        raise InputError("There are no samples to sum up.")
    rows: dict[Any, list[Mapping[str, Any]]] = {}
    for sample in samples:
        rows.setdefault(sample["batch_index"], []).append(sample)
    seen: Counter[tuple[str, str]] = Counter()
    scores = {}
    for group in rows.values():
        asked = source_name(group[0].get("data_source")), json.dumps(group[0]["input"], sort_keys=True)
        scores[_Prompt(*asked, seen[asked])] = [sample["score"] for sample in group]
        seen[asked] += 1
    return scores


def _by_source(items: Mapping[_Prompt, _Item], sum_up: Callable[[list[_Item]], dict[str, Any]]) -> dict[str, Any]:
    sources: dict[str, list[_Item]] = {}
    for prompt, item in items.items():
        sources.setdefault(prompt.source, []).append(item)
    return {
        "overall": sum_up(list(items.values())),
        "data_sources": {name: sum_up(sources[name]) for name in sorted(sources)},
    }


def _sizes(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _names(most: int) -> list[str]:
    return ["mean", *(f"{kind}@{k}" for kind in ("pass", "best") for k in _sizes(most))]


def _measures(group: Sequence[float | None], most: int, pass_score: float) -> dict[str, float]:
    """Only those that the prompt has enough scored answers for."""
    scores = [score for score in group if score is not None]
    passed = [bool(np.float32(score) >= np.float32(pass_score)) for score in scores]  # scores have been through fp32
    found = {"mean": fmean(scores)} if scores else {}
    for k in _sizes(most):
        if k <= len(scores):
            found |= {f"pass@{k}": pass_at_k(passed, k), f"best@{k}": best_at_k(scores, k)}
    return found


def _estimate(values: list[float], interval: Callable[[list[float]], list[float] | None]) -> dict[str, Any]:
    if not values:
        return {"value": None, "interval": None, "prompts": 0}
    return {"value": fmean(values), "interval": interval(values), "prompts": len(values)}
