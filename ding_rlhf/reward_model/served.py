"""A reward behind a URL. `reward_model.server` is the other end."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

from ding_rlhf.data.messages import Rendered
from ding_rlhf.errors import blaming
from ding_rlhf.net.client import HttpClient, RequestError
from ding_rlhf.reward_model import base
from ding_rlhf.reward_model.arguments import Answer, answers_in
from ding_rlhf.reward_model.base import Outcome, Reward, Scores, ScoringError

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

_ANSWERS_PER_REQUEST = 16
_TOO_LONG = re.compile(r"context.(length|size|window)|too (long|large)|(maximum|max).{0,20}length", re.IGNORECASE)


class ServedReward(Reward):
    """Gets scores from a server, such as `ding-rlhf serve-reward`. The answers of a failed request get None.

    It posts `{"prompts": [...], "responses": [...]}` to `url`, and reads `{"scores": [...]}`. `system_prompt` is the
    one that the answers were sampled under, and `options` are for `HttpClient`.
    """

    always_applies = True

    def __init__(self, url: str, *, name: str = "served", system_prompt: str | None = None, **options: Any) -> None:
        self.name, self._client, self._system_prompt = name, HttpClient(url, **options), system_prompt

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        answers, who = answers_in(batch, is_eval, self._system_prompt), f"The reward '{self.name}'"
        with blaming(who):
            outcomes = base.on_one_rank(lambda: self._post(answers, _ANSWERS_PER_REQUEST), who)
        return base.report_scores(outcomes, batch.origins, who)

    def _post(self, answers: list[Answer], per_request: int) -> list[Outcome]:
        groups = [answers[start : start + per_request] for start in range(0, len(answers), per_request)]
        replies = self._client.post_all(list(map(_request_body, groups)), _read_scores)
        outcomes: list[Outcome] = []
        retries: list[int] = []
        for group, reply in zip(groups, replies, strict=True):
            if not isinstance(reply, RequestError):
                outcomes += reply
                continue
            failure = scoring_error(reply)
            if failure.kind in base.OVERRUNS and len(group) > 1:
                retries += range(len(outcomes), len(outcomes) + len(group))
            outcomes += [failure] * len(group)
        if retries:  # one long answer fails its whole request, and the others must not get the worst score for it
            for i, outcome in zip(retries, self._post([answers[i] for i in retries], per_request=1), strict=True):
                outcomes[i] = outcome
        return outcomes


def scoring_error(error: RequestError) -> ScoringError:
    """Return what a failed request means for its answers."""
    if error.is_timeout:
        return ScoringError(str(error), "no_reply")
    if error.status == 413 or (error.status in (400, 422, 429) and _TOO_LONG.search(str(error))):
        return ScoringError(str(error), "too_long")
    return ScoringError(str(error), "refused" if error.status in range(400, 500) and not error.retryable else "outage")


def _request_body(answers: list[Answer]) -> dict[str, Any]:
    body: dict[str, Any] = {"prompts": [], "responses": [answer.response for answer in answers]}
    for answer in answers:
        needs_system_prompt = answer.system_prompt is not None and not isinstance(answer.prompt, Rendered)
        body["prompts"].append(answer.prompt_messages if needs_system_prompt else answer.prompt)
    tools = [getattr(answer.prompt, "tools", None) for answer in answers]
    return body | {"tools": tools} if any(tools) else body


def _read_scores(request: Any, reply: Any) -> list[Outcome]:
    """Read a server's reply. `HttpClient` takes an exception from here for a broken reply, and retries."""
    if not isinstance(reply["scores"], list) or len(reply["scores"]) != len(request["responses"]):
        raise ValueError
    return [_outcome(score if isinstance(score, dict) else {"score": score}) for score in reply["scores"]]


def _outcome(given: dict[str, Any]) -> Outcome:
    if given["score"] is None:
        return None
    if not abs(given["score"]) < base.LARGEST_SCORE:
        raise ValueError
    if given.get(base.ANSWER_CUT):
        return ScoringError("the answer is longer than the served model reads", "too_long")
    return {key: float(x) for key, x in given.items() if isinstance(x, int | float) and math.isfinite(x)}
