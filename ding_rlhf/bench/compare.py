"""Two results side by side, as Markdown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ding_rlhf.bench.markdown import code, number, table
from ding_rlhf.bench.noise import MIN_RUNS, noise, trimmed_mean
from ding_rlhf.bench.results import LABELS, REWARD, Benchmark, Result
from ding_rlhf.errors import InputError

THRESHOLD = 0.05
# No workload slows down quite as the calibration's does, so this share of its correction counts as noise.
_CALIBRATION_ERROR = 1 / 3
_WIDE_NOISE = 0.15  # past this, a figure that takes a fifth longer may go unmarked


@dataclass(frozen=True)
class Change:
    """Higher is better in every figure."""

    benchmark: str
    figure: str
    base: float  # as measured
    head: float
    change: float  # as a share of the base
    noise: float | None  # the largest change in that direction that chance explains
    drift: float = 0.0  # the logarithm of the machine's own change of speed

    @property
    def is_marked(self) -> bool:
        return self.noise is not None and abs(self.change) > max(THRESHOLD, self.noise)

    @property
    def is_regression(self) -> bool:
        return self.is_marked and self.change < 0

    def cells(self) -> list[str]:
        worse, better = ("lower", "higher") if self.figure == REWARD else ("slower", "faster")
        if self.noise is None:
            verdict = "not judged"
        elif self.is_marked:
            verdict = f"**{worse if self.is_regression else better}**"
        else:
            verdict = "within noise" if abs(self.change) > THRESHOLD else ""
        figures = number(self.base), number(self.head), f"{self.change:+.1%}"
        spread = "" if self.noise is None else f"{self.noise:.1%}"
        return [code(self.benchmark), LABELS.get(self.figure) or code(self.figure), *figures, spread, verdict]


class Comparison:
    """Speeds are calibrated unless `raw`. A regression is a figure marked as worse, or a failure that is new."""

    def __init__(self, base: Result, head: Result, raw: bool = False) -> None:
        self._base, self._head, self._raw = base, head, raw
        self._old, self._new = ({each.name: each for each in result.benchmarks} for result in (base, head))
        self._shared = [(self._old[name], new) for name, new in self._new.items() if name in self._old]
        if not self._shared:
            raise InputError("The two results have no benchmark in common.")
        figures = [
            (old, new, figure)
            for old, new in self._shared
            for figure in new.figures
            if figure in old.figures and old.definition == new.definition
        ]
        self.changes = [_change(*each, not raw, len(figures)) for each in figures]
        known = [name for name, old in self._old.items() if old.status not in ("passed", "unfinished")]
        self.new_failures = [name for name, new in self._new.items() if new.status != "passed" and name not in known]

    @property
    def regressions(self) -> int:
        return len(self.new_failures) + sum(change.is_regression for change in self.changes)

    def markdown(self) -> str:
        count, judged = self.regressions, sum(change.noise is not None for change in self.changes)
        verdict = f"**{count} regression{'s' * (count > 1)}.**" if count else "No regression."
        header = ["Benchmark", "Figure", "Base", "Head", "Change" if self._raw else "Calibrated change", "Noise", ""]
        parts = [
            f"Base {code(self._base.title)}, head {code(self._head.title)}. {verdict} Figures judged: {judged}.",
            table(header, [change.cells() for change in self.changes]) if self.changes else "",
            "\n".join(f"- {note}" for note in (*self._benchmark_notes(), *self._setting_notes(), *self._noise_notes())),
        ]
        return "\n\n".join(filter(None, parts))

    def _benchmark_notes(self) -> Iterator[str]:
        for side, own, other in (("base", self._old, self._new), ("head", self._new, self._old)):
            for name, each in own.items():
                if each.verdict != "passed":
                    is_new = side == "head" and name in self.new_failures
                    problem = f" {code(each.problem)}" if each.problem else ""
                    yield f"{'**New failure.** ' * is_new}In the {side}, {code(name)}: {each.verdict}.{problem}"
                if name not in other:
                    yield f"Only in the {side}: {code(name)}."
                elif each.status == other[name].status == "passed":
                    for figure in [figure for figure in each.figures if figure not in other[name].figures]:
                        yield f"Only in the {side}: {code(figure)} of {code(name)}."
        for old, new in self._shared:
            if keys := _differing(old.definition, new.definition):
                yield f"{code(new.name)} is not compared, since it differs in {', '.join(map(code, keys))}."

    def _setting_notes(self) -> Iterator[str]:
        base, head = self._base, self._head
        for opening, old, new in (
            ("The suites differ", {"name": base.suite}, {"name": head.suite}),
            ("**The modes differ**", {"mode": base.mode}, {"mode": head.mode}),
            ("**The machines differ**, so a change may not be the code's", base.machine, head.machine),
            ("The versions differ", base.versions, head.versions),
        ):
            if keys := _differing(old, new):
                yield f"{opening}: {'; '.join(code(f'{key}: {old.get(key)} to {new.get(key)}') for key in keys)}."

    def _noise_notes(self) -> Iterator[str]:
        drifts = [change.drift for change in self.changes if change.figure != REWARD]
        if drifts and abs(drift := math.expm1(statistics.median(drifts))) > THRESHOLD:
            use = "The changes include that." if self._raw else "The changes leave that out; `--raw` keeps it in."
            yield f"The calibration workload's speed changed by {drift:+.0%}. {use}"
        if any(change.noise is None for change in self.changes):
            yield f"A figure is judged only with {MIN_RUNS} or more `rounds` on each side, which its noise comes from."
        if wide := sum((change.noise or 0) > _WIDE_NOISE for change in self.changes):
            yield f"Figures with noise over {_WIDE_NOISE:.0%}, in which a regression can hide: {wide}. Add `rounds`."


def _differing(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _change(old: Benchmark, new: Benchmark, figure: str, calibrated: bool, comparisons: int) -> Change:
    shown = new.name, figure, old.figures[figure], new.figures[figure]
    if figure == REWARD:
        base, head = old.samples()[figure], new.samples()[figure]
        size, reach = abs(trimmed_mean(base)) or abs(trimmed_mean(head)) or 1, noise(base, head, comparisons)
        return Change(*shown, _shift(base, head) / size, reach and reach / size)

    def logarithms(calibrated: bool) -> list[list[float]]:  # a speed's noise is a factor
        return [list(map(math.log, side.samples(calibrated)[figure])) for side in (old, new)]

    base, head = logarithms(calibrated)
    shift, reach = _shift(base, head), noise(base, head, comparisons)
    drift = _shift(*logarithms(False)) - _shift(*logarithms(True))
    if reach is not None:
        reach += _CALIBRATION_ERROR * abs(drift) * calibrated
        reach = abs(math.expm1(math.copysign(min(reach, 100), shift)))
    return Change(*shown, math.expm1(shift), reach, drift)


def _shift(base: list[float], head: list[float]) -> float:
    return trimmed_mean(head) - trimmed_mean(base)
