"""Compares two results of a suite: which figures differ by more than runs differ among themselves."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ding_rlhf.bench.markdown import number, table
from ding_rlhf.bench.results import LABELS, REWARD, Benchmark, Result
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation.statistics import t_quantile
from ding_rlhf.text import code

THRESHOLD = 0.05  # the least relative change that is marked
MIN_RUNS = 3  # on each side, for an estimate of the noise
FALSE_ALARMS = 0.02  # the chance that noise alone passes its bound anywhere in a table, in either direction
_TRIMMED = 0.2  # the share of the runs that is left out at each end
# No workload slows down exactly as the calibration's does, so this share of its correction counts as noise.
_CALIBRATION_ERROR = 1 / 3
_WIDE_NOISE = 0.15  # past this, a figure that takes a fifth longer may go unmarked


@dataclass(frozen=True)
class Change:
    """How one figure of one benchmark has changed. Higher is better in every figure."""

    benchmark: str
    figure: str
    base: float  # this and `head` are as measured
    head: float
    change: float  # as a share of the base
    noise: float | None  # the largest change in that direction that chance explains; None with too few runs
    drift: float = 0.0  # the logarithm of the machine's own change of speed

    @property
    def is_marked(self) -> bool:
        """Whether the change passes both the threshold and the noise."""
        return self.noise is not None and abs(self.change) > max(THRESHOLD, self.noise)

    @property
    def is_regression(self) -> bool:
        """Whether it is marked, and for the worse."""
        return self.is_marked and self.change < 0

    def cells(self) -> list[str]:
        """Return its row of the table."""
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
    """The `changes` and `new_failures` from one result to another. Speeds are calibrated unless `raw`."""

    def __init__(self, base: Result, head: Result, raw: bool = False) -> None:
        self._base, self._head, self._raw = base, head, raw
        self._old, self._new = ({each.name: each for each in result.benchmarks} for result in (base, head))
        self._shared = [(self._old[name], new) for name, new in self._new.items() if name in self._old]
        if not self._shared:
            raise InputError("The two results have no benchmark in common.")
        comparable = [(old, new) for old, new in self._shared if old.definition == new.definition]
        figures = [(old, new, figure) for old, new in comparable for figure in new.figures if figure in old.figures]
        self.changes = [_change(old, new, figure, not raw, len(figures)) for old, new, figure in figures]
        known = [name for name, old in self._old.items() if old.status not in ("passed", "unfinished")]
        self.new_failures = [name for name, new in self._new.items() if new.status != "passed" and name not in known]

    @property
    def regressions(self) -> int:
        """The number of figures that are marked as worse, and of failures that the base did not have."""
        return len(self.new_failures) + sum(change.is_regression for change in self.changes)

    def markdown(self) -> str:
        """Return the verdict, the table of changes, and notes on all that qualifies them."""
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
                    alert = "**New failure.** " if side == "head" and name in self.new_failures else ""
                    problem = f" {code(each.runs[-1].problem)}" if each.runs and each.runs[-1].problem else ""
                    yield f"{alert}In the {side}, {code(name)}: {each.verdict}.{problem}"
                if name not in other:
                    yield f"Only in the {side}: {code(name)}."
                elif each.status == other[name].status == "passed":
                    for figure in sorted(each.figures.keys() - other[name].figures.keys()):
                        yield f"Only in the {side}: {code(figure)} of {code(name)}."
        for old, new in self._shared:
            if keys := _differing_keys(old.definition, new.definition):
                yield f"{code(new.name)} is not compared, since it differs in {', '.join(map(code, keys))}."

    def _setting_notes(self) -> Iterator[str]:
        base, head = self._base, self._head
        for opening, old, new in (
            ("The suites differ", {"name": base.suite}, {"name": head.suite}),
            ("**The modes differ**", {"mode": base.mode}, {"mode": head.mode}),
            ("**The machines differ**, so a change may not be the code's", base.machine, head.machine),
            ("The versions differ", base.versions, head.versions),
        ):
            if keys := _differing_keys(old, new):
                yield f"{opening}: {'; '.join(code(f'{key}: {old.get(key)} to {new.get(key)}') for key in keys)}."

    def _noise_notes(self) -> Iterator[str]:
        drift = math.expm1(statistics.median([each.drift for each in self.changes if each.figure != REWARD] or [0]))
        if abs(drift) > THRESHOLD:
            use = "The changes include that." if self._raw else "The changes leave that out; `--raw` keeps it in."
            yield f"The calibration workload's speed changed by {drift:+.0%}. {use}"
        if any(change.noise is None for change in self.changes):
            yield f"A figure is judged only with {MIN_RUNS} or more `rounds` on each side, which its noise comes from."
        if wide := sum((change.noise or 0) > _WIDE_NOISE for change in self.changes):
            yield f"Figures with noise over {_WIDE_NOISE:.0%}, in which a regression can hide: {wide}. Add `rounds`."


def _differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _change(old: Benchmark, new: Benchmark, figure: str, calibrated: bool, comparisons: int) -> Change:
    """Compare one figure. A speed is compared in logarithms, since its noise is a factor."""
    shown = new.name, figure, old.figures[figure], new.figures[figure]
    if figure == REWARD:
        base, head = old.samples()[figure], new.samples()[figure]
        size, bound = abs(trimmed_mean(base)) or abs(trimmed_mean(head)) or 1, noise(base, head, comparisons)
        return Change(*shown, _shift(base, head) / size, bound and bound / size)

    def logarithms(calibrated: bool) -> list[list[float]]:
        return [list(map(math.log, side.samples(calibrated)[figure])) for side in (old, new)]

    base, head = logarithms(calibrated)
    shift, bound = _shift(base, head), noise(base, head, comparisons)
    drift = _shift(*logarithms(False)) - _shift(*logarithms(True))
    if bound is not None:
        bound += _CALIBRATION_ERROR * abs(drift) if calibrated else 0
        bound = abs(math.expm1(math.copysign(min(bound, 100), shift)))
    return Change(*shown, math.expm1(shift), bound, drift)


def _shift(base: list[float], head: list[float]) -> float:
    return trimmed_mean(head) - trimmed_mean(base)


def trimmed_mean(values: Sequence[float]) -> float:
    """Return the mean without the lowest and the highest fifth of the values."""
    cut = int(_TRIMMED * len(values))
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def noise(base: Sequence[float], head: Sequence[float], comparisons: int = 1) -> float | None:
    """Return how far apart two trimmed means may lie by chance (Yuen 1974), or None if a side has too few runs.

    The bound holds for so many `comparisons` at once, by Bonferroni's inequality.
    """
    if min(len(base), len(head)) < MIN_RUNS:
        return None
    sides = [_squared_error(base), _squared_error(head)]
    total = sum(error for error, _ in sides)
    if not total:
        return 0.0
    freedom = 1 / sum((error / total) ** 2 / its_freedom for error, its_freedom in sides)
    return t_quantile(freedom, 1 - FALSE_ALARMS / comparisons) * math.sqrt(total)


def _squared_error(values: Sequence[float]) -> tuple[float, int]:
    """Return the trimmed mean's squared standard error, from the winsorised variance, and its degrees of freedom."""
    ordered, cut = sorted(values), int(_TRIMMED * len(values))
    winsorised, kept = [min(max(value, ordered[cut]), ordered[-1 - cut]) for value in values], len(values) - 2 * cut
    return statistics.variance(winsorised) * (len(values) - 1) / (kept * (kept - 1)), kept - 1
