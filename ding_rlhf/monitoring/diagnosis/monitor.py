"""From rows of metrics to findings, a row at a time, so that the loop and the report find the same."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, get_args

from ding_rlhf.errors import InputError
from ding_rlhf.monitoring.diagnosis.held_out import evaluation_figures
from ding_rlhf.monitoring.diagnosis.history import Figures, History, figures, mean
from ding_rlhf.monitoring.diagnosis.rules import KEYS
from ding_rlhf.monitoring.diagnosis.signs import SIGNS, Pace, WarningName

FORMAT_VERSION = 1
BLOCK = 5  # iterations
_BY_PACE = {pace: {name: sign for name, sign in SIGNS.items() if sign.pace == pace} for pace in get_args(Pace)}


@dataclass(frozen=True)
class Finding:
    """A sign's latest spell, from iteration `since` to `until`. All its text is plain."""

    name: str
    title: str
    metric: str  # the key that shows it best
    since: int
    until: int
    holds: bool  # False once the sign has been gone for as long as it took to be raised
    seen: str
    remedy: str


@dataclass
class _Track:
    streak: int = 0  # readings in a row that showed the sign
    began: int | None = None  # that streak's first iteration
    gone: int = 0  # readings in a row that did not show it
    spells: int = 0
    holds: bool = False
    since: int | None = None
    until: int = 0
    seen: str = ""


def diagnose(
    rows: Iterable[Mapping[str, Any]], ignore: Collection[str] = (), patience: int = 3, new_scales: Collection[int] = ()
) -> list[Finding]:
    """What the rows of a metrics.jsonl show: the findings that still hold, then those that have passed.

    `new_scales` has the iterations after which the run was resumed with another reward or evaluation.
    """
    monitor = Monitor(patience, ignore)
    for row in rows:
        monitor.add(row)
        if row.get("iter") in new_scales:
            monitor.begin_new_scale()
    return monitor.findings()


class Monitor:
    """Follows a run in constant time and space for each row.

    `patience` is how many iterations a sign must last, of those that are read from single iterations.
    """

    def __init__(self, patience: int = 3, ignore: Collection[str] = ()) -> None:
        if patience < 1:
            raise InputError(f"patience must be 1 or more, but is {patience}.")
        self._patience, self._ignore = patience, {ignore} if isinstance(ignore, str) else set(ignore)
        self._tracks = {name: _Track() for name in SIGNS}
        self._history = History()
        self._block: list[Figures] = []

    def add(self, row: Mapping[str, Any]) -> list[Finding]:
        """Returns the news: a sign's first spell, and of one that comes and goes the second, the fourth, and so on."""
        now, news = figures(row, ("iter", *KEYS)), []
        if "iter" not in now:
            return []
        iteration = int(now["iter"])
        if iteration > 0:
            self._history.add(now)
            self._block.append(now)
            news += self._read("iteration", now, iteration, iteration)
        if len(self._block) == BLOCK:
            block, self._block = self._block, []
            means = {key: mean(found) for key in KEYS if (found := [one[key] for one in block if key in one])}
            news += self._read("block", means, int(block[0]["iter"]), iteration)
        if "eval/reward/mean" in row:
            news += self._read("evaluation", evaluation_figures(row), iteration, iteration)
        return news

    def begin_new_scale(self) -> None:
        """The reward or the evaluation has changed, so later scores are not compared with the earlier ones."""
        self._history.forget_rewards()
        self._block = []

    def _read(self, pace: Pace, now: Figures, first: int, last: int) -> list[Finding]:
        news = []
        for name, sign in _BY_PACE[pace].items():
            seen, track, lasts = sign.rule(now, self._history), self._tracks[name], sign.lasts or self._patience
            if seen is None:
                continue
            if not seen:
                track.streak, track.began, track.gone = 0, None, track.gone + 1
                track.holds = track.holds and track.gone < lasts
                continue
            if track.began is None:
                track.began = first - track.streak  # an unversioned checkpoint has only the streak
            track.streak, track.gone = track.streak + 1, 0
            is_new = not track.holds and track.streak >= lasts
            if is_new or (track.holds and track.since is None):
                track.holds, track.since, track.spells = True, track.began, track.spells + 1
            if track.holds:
                track.until, track.seen = last, seen
            if is_new and track.spells.bit_count() == 1 and name not in self._ignore:
                news.append(self._finding(name))
        return news

    def _finding(self, name: WarningName) -> Finding:
        sign, track = SIGNS[name], self._tracks[name]
        assert track.since is not None
        return Finding(name, sign.title, sign.metric, track.since, track.until, track.holds, track.seen, sign.remedy)

    def findings(self) -> list[Finding]:
        names = [name for name, track in self._tracks.items() if track.spells and name not in self._ignore]
        return sorted(map(self._finding, names), key=lambda finding: not finding.holds)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "tracks": {name: asdict(track) for name, track in self._tracks.items()},
            "history": asdict(self._history),
            "block": copy.deepcopy(self._block),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "format_version" not in state:  # each sign's streak, and nothing else
            self._tracks |= {name: _Track(streak, holds=streak >= self._patience) for name, streak in state.items()}  # type: ignore[misc]
            return
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("The checkpoint's health_check state is from a newer ding_rlhf. Upgrade to resume it.")
        state = copy.deepcopy(state)
        self._tracks |= {name: _Track(**track) for name, track in state["tracks"].items()}
        self._history, self._block = History(**state["history"]), state["block"]
