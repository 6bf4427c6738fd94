"""Turns rows of metrics into findings, one row at a time, so that the training loop and the report find the same."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ding_rlhf.atomic_files import check_format
from ding_rlhf.errors import check_at_least
from ding_rlhf.monitoring.signs import KEYS, SIGNS, History, Metrics, Window, evaluation_metrics, mean, usable_metrics

FORMAT_VERSION = 1  # of the state in a checkpoint
BLOCK = 5  # iterations whose mean a trend is read from


@dataclass(frozen=True)
class Finding:
    """The latest period in which a sign of trouble showed. All its text is plain."""

    name: str  # as in `log.ignore_warnings`
    title: str
    metric: str  # the key that shows it best
    since: int  # the period's first iteration
    until: int  # and its last, so far
    holds: bool  # False once the sign has been gone for as long as it took to be raised
    seen: str  # the evidence, as a sentence with the figures
    remedy: str  # the settings to try


@dataclass
class _Track:
    """How one sign has behaved so far. Checkpoints store these fields by name."""

    streak: int = 0  # readings in a row that showed the sign
    began: int | None = None  # that streak's first iteration
    gone: int = 0  # readings in a row that did not show it
    spells: int = 0  # how many times it has been raised
    holds: bool = False
    since: int | None = None
    until: int = 0
    seen: str = ""


class Monitor:
    """Follows a run's metrics, in constant time and space for each row.

    A sign that one iteration can show must last `patience` iterations. `ignore` names signs never to report.
    """

    def __init__(self, patience: int = 3, ignore: Collection[str] = ()) -> None:
        check_at_least(1, patience=patience)
        self._patience, self._ignore = patience, {ignore} if isinstance(ignore, str) else set(ignore)
        self._tracks = {name: _Track() for name in SIGNS}
        self._history = History()
        self._block: list[Metrics] = []

    def add(self, row: Mapping[str, Any]) -> list[Finding]:
        """Read one row, and return the signs that it raises. One that comes and goes is returned ever more rarely."""
        now, raised = usable_metrics(row, ("iter", *KEYS)), []
        if "iter" not in now:
            return []
        iteration = int(now["iter"])
        if iteration > 0:
            self._history.add(now)
            self._block.append(now)
            raised += self._apply_rules("iteration", now, iteration, iteration)
        if len(self._block) == BLOCK:
            block, self._block = self._block, []
            means = {key: mean(values) for key in KEYS if (values := [one[key] for one in block if key in one])}
            raised += self._apply_rules("block", means, int(block[0]["iter"]), iteration)
        if "eval/reward/mean" in row:
            raised += self._apply_rules("evaluation", evaluation_metrics(row), iteration, iteration)
        return raised

    def begin_new_scale(self) -> None:
        """Stop comparing later scores with earlier ones, because the reward or the evaluation has changed."""
        self._history.forget_rewards()
        self._block = []

    def findings(self) -> list[Finding]:
        """Return each sign that has ever been raised: those that still hold first, and the gravest first among them."""
        names = [name for name, track in self._tracks.items() if track.spells and name not in self._ignore]
        return sorted(map(self._finding, names), key=lambda finding: not finding.holds)

    def _apply_rules(self, window: Window, now: Metrics, first: int, last: int) -> list[Finding]:
        """Update each sign of this window from the metrics of iterations `first` to `last`."""
        raised = []
        for name, sign in SIGNS.items():
            evidence = sign.rule(now, self._history) if sign.window == window else None
            if evidence is None:
                continue
            track, needed = self._tracks[name], self._patience if window == "iteration" else sign.readings
            if not evidence:
                track.streak, track.began, track.gone = 0, None, track.gone + 1
                track.holds = track.holds and track.gone < needed
                continue
            if track.began is None:
                track.began = first - track.streak  # a checkpoint of release 0.1 has only the streak
            track.streak, track.gone = track.streak + 1, 0
            is_new = not track.holds and track.streak >= needed
            if is_new or (track.holds and track.since is None):
                track.holds, track.since, track.spells = True, track.began, track.spells + 1
            if track.holds:
                track.until, track.seen = last, evidence
            if is_new and track.spells.bit_count() == 1 and name not in self._ignore:  # the 1st, 2nd, 4th, ... time
                raised.append(self._finding(name))
        return raised

    def _finding(self, name: str) -> Finding:
        sign, track = SIGNS[name], self._tracks[name]
        assert track.since is not None
        return Finding(name, sign.title, sign.metric, track.since, track.until, track.holds, track.seen, sign.remedy)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "tracks": {name: asdict(track) for name, track in self._tracks.items()},
            "history": asdict(self._history),
            "block": copy.deepcopy(self._block),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "format_version" not in state:  # release 0.1 stored each sign's streak, and nothing else
            self._tracks |= {name: _Track(streak, holds=streak >= self._patience) for name, streak in state.items()}
            return
        check_format(state["format_version"], FORMAT_VERSION, "The checkpoint's health_check state")
        state = copy.deepcopy(state)
        self._tracks |= {name: _Track(**track) for name, track in state["tracks"].items()}
        self._history, self._block = History(**state["history"]), state["block"]
