from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

from ding_rlhf.data.messages import Rendered
from ding_rlhf.errors import blaming
from ding_rlhf.net.client import HttpClient, RequestError
from ding_rlhf.reward_model.arguments import Answer, answers_in
from ding_rlhf.reward_model.base import (
    ANSWER_CUT,
    LARGEST_SCORE,
    OVERRUNS,
    Reward,
    Scores,
    ScoringError,
    on_one_rank,
    without_failures,
)

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

_ANSWERS_PER_REQUEST = 16
_TOO_LONG = re.compile(r"context.(length|size|window)|too (long|large)|(maximum|max).{0,20}length", re.IGNORECASE)
_Outcome = dict[str, float] | ScoringError | None


class ServedReward(Reward):
    """A reward behind a URL, such as that of `ding-rlhf serve-reward`. `options` are those of `HttpClient`.

    It posts {"prompts": [...], "responses": [...]}, and reads {"scores": [...]}. A failed request gives None.
    """

    always_applies = True

    def __init__(self, url: str, *, name: str = "served", system_prompt: str | None = None, **options: Any) -> None:
        self.name, self._client, self._system_prompt = name, HttpClient(url, **options), system_prompt

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        answers = answers_in(batch, is_eval, self._system_prompt)
        with blaming(who := f"The reward '{self.name}'"):
            results = on_one_rank(lambda: self._ask(answers, _ANSWERS_PER_REQUEST), who)
        return without_failures(results, batch.origins, who)

    def _ask(self, answers: list[Answer], per_request: int) -> list[_Outcome]:
        groups = [answers[start : start + per_request] for start in range(0, len(answers), per_request)]
        results: list[_Outcome] = []
        suspects: list[int] = []
        for group, reply in zip(groups, self._client.post_all(list(map(_request, groups)), _scores_in), strict=True):
            if not isinstance(reply, RequestError):
                results += reply
                continue
            failure = scoring_error(reply)
            if failure.kind in OVERRUNS and len(group) > 1:
                suspects += range(len(results), len(results) + len(group))
            results += [failure] * len(group)
        if suspects:  # one long answer fails its whole request, and the others must not get the worst score for it
            for place, result in zip(suspects, self._ask([answers[place] for place in suspects], 1), strict=True):
                results[place] = result
        return results


def scoring_error(error: RequestError) -> ScoringError:
    """What a failed request means for its answers."""
    if error.is_timeout:
        return ScoringError(str(error), "no_reply")
    if error.status == 413 or (error.status in (400, 422, 429) and _TOO_LONG.search(str(error))):
        return ScoringError(str(error), "too_long")
    return ScoringError(str(error), "refused" if error.status in range(400, 500) and not error.retryable else "outage")


def _request(answers: list[Answer]) -> dict[str, Any]:
    prompts = [a.prompt if a.system_prompt is None or isinstance(a.prompt, Rendered) else a.asked for a in answers]
    tools = [getattr(answer.prompt, "tools", None) for answer in answers]
    return {"prompts": prompts, "responses": [a.response for a in answers], **({"tools": tools} if any(tools) else {})}


def _scores_in(request: Any, reply: Any) -> list[_Outcome]:
    if not isinstance(reply["scores"], list) or len(reply["scores"]) != len(request["responses"]):
        raise ValueError
    return [_figures(score if isinstance(score, dict) else {"score": score}) for score in reply["scores"]]


def _figures(given: dict[str, Any]) -> _Outcome:
    if given["score"] is None:
        return None
    if not abs(given["score"]) < LARGEST_SCORE:
        raise ValueError
    if given.get(ANSWER_CUT):
        return ScoringError("the answer is longer than the served model reads", "too_long")
    return {key: float(x) for key, x in given.items() if isinstance(x, int | float) and math.isfinite(x)}
