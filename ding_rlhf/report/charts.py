"""The curves of the page, thinned so that a run of any length fits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ding_rlhf.diagnosis import Finding
from ding_rlhf.report.run import Run
from ding_rlhf.report.shorten import clipped, listed, rounded

MAIN = {
    "reward/mean": ("Reward", "mean score of an answer"),
    "kl/mean": ("KL from the reference", "nats per answer"),
    "policy/entropy": ("Entropy", "nats per token"),
    "length/mean": ("Length", "tokens per answer"),
    "loss": ("Loss", "lower is better"),
    "accuracy": ("Accuracy", "share of comparisons ranked right"),
    "score/gap": ("Score gap", "preferred answer less the other"),
}
_POINTS = 20_000  # for the main charts together, and as many for the rest
_FEWEST, _MOST = 40, 500  # points of one curve
_TICKS = 200  # of a clock
Chart = dict[str, Any]


def main_charts(runs: Sequence[Run]) -> list[Chart]:
    names = [name for name in _names(runs) if name in MAIN]
    charts = {chart["key"]: chart for chart in _charts(runs, names)}
    return [charts[key] | {"title": title, "unit": unit} for key, (title, unit) in MAIN.items() if key in charts]


def other_charts(runs: Sequence[Run]) -> tuple[list[Chart], str | None]:
    """With a note, if there are too many to draw."""
    names = sorted((name for name in _names(runs) if name not in MAIN), key=lambda name: (name.count("/"), name))
    room = max(_POINTS // _FEWEST // len(runs), 1)
    note = f"To keep the page small, these are not drawn: {listed(names[room:])}." if names[room:] else None
    return _charts(runs, sorted(names[:room])), note


def _names(runs: Sequence[Run]) -> set[str]:
    """A metric and its held-out twin share a chart."""
    return {key.removeprefix("eval/") for run in runs for key in run.metrics} - {"iter", "env_step", "train_iter"}


def _charts(runs: Sequence[Run], names: Sequence[str]) -> list[Chart]:
    def keys(run: Run, name: str) -> list[str]:
        return [key for key in (name, f"eval/{name}") if key in run.metrics]

    most = _share(sum(len(keys(run, name)) for run in runs for name in names))
    charts = []
    for name in names:
        curves = [
            {"run": number, "heldOut": key != name, **_thinned(run.points("iter", key), most)}
            for number, run in enumerate(runs)
            for key in keys(run, name)
        ]
        charts.append({"key": clipped(name, 200), "curves": curves})
    return charts


def _share(curves: int) -> int:
    return min(max(_POINTS // max(curves, 1), _FEWEST), _MOST)


def _pooled(values: Sequence[float], size: int, by: np.ufunc | None = None) -> list[float]:
    """The mean of each `size` neighbours, or what `by` makes of them."""
    array, starts = np.array(values, float), np.arange(0, len(values), size)
    found = by.reduceat(array, starts) if by else np.add.reduceat(array, starts) / np.diff([*starts, len(values)])
    return list(found.tolist())


def _thinned(points: list[list[float]], most: int) -> dict[str, Any]:
    """Pooled points keep their extremes, so that a spike still shows."""
    (x, y), size = points, math.ceil(len(points[0]) / most)
    lines = {"y": y} if size == 1 else {"y": _pooled(y, size)}
    lines |= {} if size == 1 else {"low": _pooled(y, size, np.minimum), "high": _pooled(y, size, np.maximum)}
    thinned = {name: [rounded(value) for value in line] for name, line in lines.items()}
    return {"pooled": size, "x": [round(value) for value in _pooled(x, size)], **thinned}


def frontier(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Reward against KL. `best` are the points that no other beats at less KL."""
    curves = []
    for (number, run), prefix in itertools.product(enumerate(runs), ("", "eval/")):
        points = run.points("iter", f"{prefix}kl/mean", f"{prefix}reward/mean")
        if size := math.ceil(len(points[0]) / _share(8 * len(runs))):
            iterations, kl, reward = (_pooled(values, size) for values in points)
            curves.append({
                "run": number,
                "heldOut": bool(prefix),
                "pooled": size,
                "iterations": [round(value) for value in iterations],
                "x": [rounded(value) for value in kl],
                "y": [rounded(value) for value in reward],
                "best": unbeaten(kl, reward),
            })  # fmt: skip
    return curves


def unbeaten(cost: Sequence[float], gain: Sequence[float]) -> list[int]:
    found: list[int] = []
    for place in sorted(range(len(cost)), key=lambda place: (cost[place], -gain[place])):
        if not found or gain[place] > gain[found[-1]]:
            found.append(place)
    return found


def spells(runs: Sequence[Run], findings: Sequence[Sequence[Finding]]) -> list[dict[str, Any]]:
    """The iterations to shade, on the chart of the metric that shows each finding."""
    return [
        {
            "run": number,
            "key": finding.metric.removeprefix("eval/"),
            "iterations": [finding.since, run.iterations if finding.holds else finding.until],
        }
        for number, run in enumerate(runs)
        for finding in findings[number]
    ]


def clocks(run: Run) -> dict[str, list[list[float]]]:
    """What else can be on the x axis, as [iterations, values] to interpolate in."""
    iterations, seconds = run.points("iter", "time/iter")
    minutes = [iterations, [round(total / 60, 6) for total in itertools.accumulate(seconds)]]
    found = {"answers": run.points("iter", "env_step"), "minutes": minutes}
    return {
        name: [[0, *values[:: -math.ceil(len(values) / _TICKS)][::-1]] for values in points]
        for name, points in found.items()
        if any(points[1])
    }
