from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

log = logging.getLogger(__name__)
LARGEST_SCORE = 1e18  # its square must fit fp32
ANSWER_CUT = "answer_cut"  # a reward model's figure for an answer whose own start it had no room for
_Result = TypeVar("_Result")

# For each answer: its "score" and any other figures worth logging, or None where the reward does not apply.
Scores = list[dict[str, float] | None]


# Why a reward that applies gave an answer no score.
FailureKind = Literal[
    "timeout",  # a function or an env ran out of time
    "too_long",  # the text did not fit the model, or the verdict was cut off
    "no_reply",  # a server ran out of time
    "outage",  # a server failed in another way that may pass
    "refused",  # a server refused, or a verdict has no clear score
]
# A policy can cause these by writing more. Left out, such answers would cost it nothing, so they get the worst score.
OVERRUNS = ("timeout", "too_long", "no_reply")
SERVER_FAULTS = ("no_reply", "outage")


class ScoringError(Exception):
    """Why one answer has no score. It is passed around in place of the score, and `notes` go to the samples."""

    def __init__(self, cause: str, kind: FailureKind = "refused", notes: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.kind, self.notes = kind, dict(notes or {})


class Figures(dict[str, float]):
    """One answer's numbers, with `notes`: what else the reward had to say, which an evaluation's samples keep."""

    ceiling: float | None = None  # of a sum in which a part overran: the most that the answer may be given

    def __init__(self, numbers: Mapping[str, float] | None = None, notes: Mapping[str, str] | None = None) -> None:
        super().__init__(numbers or {})
        self.notes = dict(notes or {})


class ExplainedScores(list[dict[str, float] | None]):
    """Scores, with what is known of those that are None, by their places."""

    failures: dict[int, ScoringError]
    remarks: dict[int, dict[str, float]]  # the other figures of a reward that does not apply


@dataclass(frozen=True)
class ModelName:
    """A hub id or folder in a reward's `made_of`. A resume compares a folder by its files, and a hub id by its name."""

    name: str


class Reward(ABC):
    name: str
    always_applies = False  # then None is a failure, and a sum without this part would pass for a score of 0 from it
    made_of: tuple[Any, ...] = ()  # the settings that decide a score, by which a resume notices a changed reward

    @abstractmethod
    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        """On many ranks, each is given the whole batch and returns all its scores."""

    def check_columns(self, columns: Collection[str], source: str) -> None:  # noqa: B027 - most rewards need none
        """Refuse data that lacks a column that this reward needs."""


def on_one_rank(work: Callable[[], _Result], what: str) -> _Result:
    """For work that must see the whole batch, or keep to one bound on concurrency. Every rank gets the result."""
    from ding_rlhf.distributed import ranks  # late: a config is checked before torch is imported

    return ranks.divide([work], [1], lambda _: [work()], what)[0]


def without_failures(
    results: Sequence[dict[str, float] | ScoringError | None], origins: Sequence[str], who: str
) -> Scores:
    """Each failure becomes None, and the log gives their count and the first cause."""
    scores = ExplainedScores(found if isinstance(found, dict) and "score" in found else None for found in results)
    scores.failures = {place: found for place, found in enumerate(results) if isinstance(found, ScoringError)}
    scores.remarks = {
        place: found for place, found in enumerate(results) if isinstance(found, dict) and "score" not in found
    }
    overruns = [place for place, failure in scores.failures.items() if failure.kind in OVERRUNS]
    others = [place for place, failure in scores.failures.items() if failure.kind not in OVERRUNS]
    for places, outcome in ((overruns, "the worst score"), (others, "no score")):
        if places:
            log.warning(
                "%s failed on %d of %d answers, which get %s. The first is %s: %s.",
                who, len(places), len(results), outcome, origins[places[0]], results[places[0]],
            )  # fmt: skip
    return scores
