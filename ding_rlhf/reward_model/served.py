from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ding_rlhf.data.messages import Rendered
from ding_rlhf.errors import blaming
from ding_rlhf.http_client import HttpClient
from ding_rlhf.reward_model.arguments import Answer, answers_in
from ding_rlhf.reward_model.base import LARGEST_SCORE, Reward, Scores, on_one_rank, without_failures

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

_ANSWERS_PER_REQUEST = 16


class ServedReward(Reward):
    """A reward behind a URL, such as that of `ding-rlhf serve-reward`. `options` are those of `HttpClient`.

    It posts {"prompts": [...], "responses": [...]}, and reads {"scores": [...]}. A failed request gives None.
    """

    always_applies = True

    def __init__(self, url: str, *, name: str = "served", system_prompt: str | None = None, **options: Any) -> None:
        self.name, self._client, self._system_prompt = name, HttpClient(url, **options), system_prompt

    def score(self, batch: EpisodeBatch, is_eval: bool = False) -> Scores:
        answers = answers_in(batch, is_eval, self._system_prompt)
        groups = [answers[n : n + _ANSWERS_PER_REQUEST] for n in range(0, len(answers), _ANSWERS_PER_REQUEST)]
        with blaming(who := f"The reward '{self.name}'"):
            replies = on_one_rank(lambda: self._client.post_all(list(map(_request, groups)), _scores_in), who)
        results: list[dict[str, float] | Exception | None] = []
        for group, reply in zip(groups, replies, strict=True):
            results += [reply] * len(group) if isinstance(reply, Exception) else reply
        return without_failures(results, batch.origins, who)


def _request(answers: list[Answer]) -> dict[str, Any]:
    prompts = [a.prompt if a.system_prompt is None or isinstance(a.prompt, Rendered) else a.asked for a in answers]
    tools = [getattr(answer.prompt, "tools", None) for answer in answers]
    return {"prompts": prompts, "responses": [a.response for a in answers], **({"tools": tools} if any(tools) else {})}


def _scores_in(request: Any, reply: Any) -> Scores:
    if not isinstance(reply["scores"], list) or len(reply["scores"]) != len(request["responses"]):
        raise ValueError
    return [_figures(score if isinstance(score, dict) else {"score": score}) for score in reply["scores"]]


def _figures(given: dict[str, Any]) -> dict[str, float] | None:
    if given["score"] is None:
        return None
    if not abs(given["score"]) < LARGEST_SCORE:
        raise ValueError
    return {key: float(x) for key, x in given.items() if isinstance(x, int | float) and math.isfinite(x)}
