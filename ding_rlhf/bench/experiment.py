"""One run of an experiment: trained within its budget, measured, and held against its criteria."""

from __future__ import annotations

import math
import numbers
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic

from ding_rlhf.bench import random_models
from ding_rlhf.bench.results import LEARNER, SAMPLER, Run, Speed
from ding_rlhf.bench.suite_file import Cell, Experiment, is_speed
from ding_rlhf.bonus import PPOF
from ding_rlhf.config.layers import merge
from ding_rlhf.errors import suggestion
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.framework import Context, Task

_SPEEDS = {SAMPLER: "tokens/per_second/sampling", LEARNER: "tokens/per_second/learning"}
Rows = Sequence[Mapping[str, float]]  # the metrics of each iteration


class _Meter:
    """Ends the run when its time is up, and keeps each iteration's metrics beside the machine's speed just then."""

    __name__ = "suite_meter"
    reads = writes = ()

    def __init__(self, seconds: float | None) -> None:
        from ding_rlhf.bench.calibration import Calibration

        self._seconds, self._deadline, self._calibration = seconds or math.inf, math.inf, Calibration()
        self.rows: list[dict[str, float]] = []
        self._laps: list[float] = []

    def attach(self, task: Task) -> None:
        task.on("report", self._note)  # between iterations, so that the calibration is in no step's time

    def __call__(self, ctx: Context) -> None:
        ctx.is_last = ctx.is_last or monotonic() >= self._deadline

    def _note(self, ctx: Context) -> None:
        lap = self._calibration.lap()
        if ctx.iteration == 0:
            self._deadline = monotonic() + self._seconds
            return
        self.rows.append({key: float(value) for key, value in ctx.metrics.items() if isinstance(value, numbers.Real)})
        self._laps.append(lap)

    def speeds(self) -> dict[str, Speed]:
        from ding_rlhf.bench.calibration import typical_speed

        speeds = {}
        for figure, key in _SPEEDS.items():
            timed = [(row[key], lap) for row, lap in zip(self.rows, self._laps, strict=True) if row.get(key, 0) > 0]
            if timed:
                speeds[figure] = typical_speed(*zip(*(timed[1:] or timed), strict=True))
        return speeds


def run_experiment(cell: Cell, seed: int, folder: Path) -> Run:
    from ding_rlhf.distributed.hardware import default_device

    experiment, config = cell.experiment, cell.config()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if shape := experiment.random_model:
            config = merge(config, {"model": {"actor": random_models.save(shape, default_device(), Path(scratch))}})
        agent, meter = PPOF(cfg=config, seed=seed, exp_name=folder), _Meter(experiment.budget.seconds)
        steps = agent.middleware
        if "CkptSaver" in steps.names:
            steps.remove("CkptSaver")
        if "interaction_evaluator" in steps.names:  # it must see the last iteration coming
            steps.insert_before("interaction_evaluator", meter)
        else:
            steps.append(meter)
        agent.train()
    problems = missed_criteria(experiment, meter.rows)
    return Run(
        outcome="failed" if problems else "passed",
        problem=" ".join(problems) or None,
        iterations=len(meter.rows),
        speeds=meter.speeds(),
        reward=final_value("reward/mean", meter.rows),
        criteria={metric: final_value(metric, meter.rows) for metric in experiment.at_least | experiment.at_most},
    )


def final_value(metric: str, rows: Rows) -> float | None:
    """Where a run ended up. None if it never logged the metric, or that is not finite."""
    values = [row[metric] for row in rows if metric in row]
    if is_speed(metric):
        values, summary = values[1:] or values, statistics.median  # the first iteration warms up
    else:
        values = values[-1 if metric.startswith("eval/") else -math.ceil(len(values) / 10) :]
        summary = statistics.mean
    return summary(values) if values and all(map(math.isfinite, values)) else None


def missed_criteria(experiment: Experiment, rows: Rows) -> list[str]:
    logged, problems = sorted({metric for row in rows for metric in row}), []
    for bounds, sign, side in ((experiment.at_least, 1, "below"), (experiment.at_most, -1, "above")):
        for metric, bound in bounds.items():
            if metric not in logged:
                problems.append(f"{metric} was never logged. {_advice(metric, logged)}")
            elif (value := final_value(metric, rows)) is None:
                problems.append(f"{metric} is not a finite number.")
            elif sign * value < sign * bound:
                latest = next(row for row in reversed(rows) if metric in row)
                note = training_note(latest, "eval/") if metric.startswith("eval/") else ""
                problems.append(f"{metric} is {value:.4g}{f' ({note})' if note else ''}, {side} {bound:g}.")
    return problems


def _advice(metric: str, logged: Sequence[str]) -> str:
    """The name that is spelt most alike can be of quite another figure, which would pass or fail for no reason."""
    if metric.startswith("eval/") and not any(name.startswith("eval/") for name in logged):
        return "The run made no evaluation: see eval.freq."
    mean = f"{metric}/mean"
    return f"Did you mean '{mean}'?" if mean in logged else suggestion(metric, logged)
