"""Choosing answers from rollouts.jsonl, which may hold gigabytes. Only the chosen lines are parsed."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from ding_rlhf.report.log_file import LogFile, Place
from ding_rlhf.report.run import Run
from ding_rlhf.report.shorten import embedded, is_number, rounded, spread
from ding_rlhf.report.tokens import COLUMNS, Rollout, SavedTokenizer, shown_answer

_ITERATIONS, _FEWEST, _MOST = 33, 5, 65  # the last two are answers of an iteration
_ITER = re.compile(rb'\{"iter": (\d{1,15}), ')
# Inside a JSON string a quote is escaped, so no prompt or answer can match.
_REWARD = re.compile(rb'", "reward": (null|-?\d+(?:\.\d+)?(?:e[-+]\d+)?), "reward_parts": ')


class Entry(NamedTuple):
    iteration: int
    reward: float  # -inf if it has none
    place: Place


class Iteration(NamedTuple):
    number: int
    total: int
    places: list[Place]  # the best, the worst, the median, the quartiles, and so on


def logged_answers(run: Run, room: int) -> dict[str, Any]:
    """Answers of about `room` bytes, spread over the iterations and over each one's rewards; or why there are none."""
    log = LogFile(run.folder / "rollouts.jsonl", run.notes)
    logged = list(_iterations(log)) if log.path.exists() else []
    if not logged:
        how = "train with log.rollouts=true, which a resumed run takes too" if run.stage else "use rollout_logger"
        is_coming = log.path.exists() or run.config.get("log.rollouts")
        return {"absent": "No answers are logged yet." if is_coming else f"No answers are logged. To see them, {how}."}
    chosen = [logged[place] for place in spread(len(logged), _ITERATIONS)]
    tokenizer, shown = SavedTokenizer(run.folder), dict[int, list[dict[str, Any]]]()
    for number, place in _by_priority(chosen):
        answer = {"line": place.line, **shown_answer(_rollout(log, place), tokenizer)}
        if (room := room - len(embedded(answer))) < 0 and shown:
            break
        shown.setdefault(number, []).append(answer)
    return {
        "total": sum(iteration.total for iteration in logged),
        "logged": len(logged),
        "scales": _scales([answer for answers in shown.values() for answer in answers]),
        "iterations": [
            {"number": chosen[number].number, "total": chosen[number].total, "answers": shown[number]}
            for number in sorted(shown, key=lambda number: chosen[number].number)
        ],
    }


def _iterations(log: LogFile) -> Iterator[Iteration]:
    entries = (glanced(place, line) or parsed(log, place, line) for place, line in log.lines())
    for number, group in itertools.groupby(entries, lambda entry: entry.iteration):
        ranked = sorted(group)
        yield Iteration(number, len(ranked), [ranked[rank].place for rank in spread(len(ranked), _MOST)])


def glanced(place: Place, line: bytes) -> Entry | None:
    """What `parsed` gives, for a whole line as the logger writes it."""
    if line.endswith(b"}\n") and (start := _ITER.match(line)) and (reward := _REWARD.search(line)):
        return Entry(int(start[1]), -math.inf if reward[1] == b"null" else float(reward[1]), place)
    return None


def parsed(log: LogFile, place: Place, line: bytes) -> Entry:
    record = log.parse(place, line)
    return Entry(record["iter"], record["reward"] if is_number(record.get("reward")) else -math.inf, place)


def _by_priority(chosen: list[Iteration]) -> Iterator[tuple[int, Place]]:
    """A few answers of each iteration, and then one more of each at a time."""
    for ranks in [slice(_FEWEST), *(slice(rank, rank + 1) for rank in range(_FEWEST, _MOST))]:
        for number, iteration in enumerate(chosen):
            yield from ((number, place) for place in iteration.places[ranks])


def _rollout(log: LogFile, place: Place) -> Rollout:
    try:
        return Rollout.model_validate(log.read(place))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"'{fault['loc'][0]}' is wrong ({fault['msg']})" if fault["loc"] else str(fault["ctx"]["error"])
        raise log.damaged(place, cause) from error


def _scales(answers: list[dict[str, Any]]) -> dict[str, float | None]:
    """Where each colour is at its strongest: one token in twenty lies beyond. None if the run has no such values."""
    tokens = [token for answer in answers for part in answer["parts"] for token in part.get("tokens", ())]
    scales = {}
    for name in ("advantage", "kl"):
        column = COLUMNS.index(name)
        values = [abs(token[column]) for token in tokens if token[column] is not None]
        scales[name] = rounded(np.quantile([v for v in values if v] or [1.0], 0.95), 2) if values else None
    return scales
