from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

log = logging.getLogger(__name__)
LARGEST_SCORE = 1e18  # its square must fit fp32
_Result = TypeVar("_Result")

# For each answer: its "score" and any other figures worth logging, or None where the reward does not apply.
Scores = list[dict[str, float] | None]


class Figures(dict[str, float]):
    """One answer's numbers, with `notes`: what else the reward had to say, which an evaluation's samples keep."""

    def __init__(self, numbers: Mapping[str, float] | None = None, notes: Mapping[str, str] | None = None) -> None:
        super().__init__(numbers or {})
        self.notes = dict(notes or {})


class ExplainedScores(list[dict[str, float] | None]):
    """Scores, with `notes` on the answers that failed, by their places."""

    notes: dict[int, dict[str, str]]


class Reward(ABC):
    name: str
    always_applies = False  # then None is a failure, and a sum without this part would pass for a score of 0 from it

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
    results: Sequence[dict[str, float] | Exception | None], origins: Sequence[str], who: str
) -> Scores:
    """Each failure becomes None, and the log gives their count and the first cause."""
    if failed := [
        (found, origin) for found, origin in zip(results, origins, strict=True) if isinstance(found, Exception)
    ]:
        log.warning(
            "%s failed on %d of %d answers, which get no score. The first is %s: %s.",
            who, len(failed), len(results), failed[0][1], failed[0][0],
        )  # fmt: skip
    scores = ExplainedScores(None if isinstance(found, Exception) else found for found in results)
    scores.notes = {
        place: {**getattr(found, "notes", {}), "failure": str(found)}
        for place, found in enumerate(results)
        if isinstance(found, Exception)
    }
    return scores
