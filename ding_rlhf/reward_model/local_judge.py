"""A judge's model in this process. Each rank holds a whole copy, and takes a share of the questions."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from ding_rlhf.data.messages import said
from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.randomness import preserve_random_state
from ding_rlhf.errors import InputError
from ding_rlhf.generation import LocalSampler, Request, SamplingParams
from ding_rlhf.model.loading import ModelSource, context_length
from ding_rlhf.reward_model.judge import Verdict
from ding_rlhf.reward_model.rubric import VerdictError, omits_score

log = logging.getLogger(__name__)
_REMINDER = "\nScore:"
_SCORE_TOKENS = 8


class LocalJudge:
    def __init__(self, model: str, max_new_tokens: int, **options: Any) -> None:
        log.info("Loading the judge %s.", model)
        with preserve_random_state():  # it loads in the middle of a run
            self._sampler = LocalSampler(model, **options)
        self._params = SamplingParams(max_new_tokens, temperature=0)
        self._room = _room(self._sampler.context, max_new_tokens)

    def verdicts(self, questions: Sequence[str]) -> list[Verdict | VerdictError]:
        encoded = list(map(self._encode, questions))
        costs = [len(ids) + self._params.max_new_tokens for ids in encoded]
        return ranks.divide(encoded, costs, self._answer, "judging")

    def _encode(self, question: str) -> list[int]:
        chat = self._sampler.chat
        # Broken by a space, a control token in the judged text cannot end the turn and write the verdict.
        text = chat.control_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", question)
        return chat.encode([said("user", text)], self._room)

    def _answer(self, questions: list[list[int]]) -> list[Verdict | VerdictError]:
        requests = [Request(ids) for ids in questions if len(ids) <= self._room]
        completions = (group[0] for group in self._sampler.complete(requests, self._params))
        written = [Verdict(found.text(self._sampler.chat), found.finish_reason == "length") for found in completions]
        verdicts = iter(self._with_scores(requests, written))
        return [
            next(verdicts)
            if len(ids) <= self._room
            else VerdictError(
                f"the rubric and the exchange are too long: there is room for {self._room} tokens", "too_long"
            )
            for ids in questions
        ]

    def _with_scores(self, requests: list[Request], verdicts: list[Verdict]) -> list[Verdict]:
        """Small models often end without the last line. It is then begun for them, and they fill in the number."""
        chat = self._sampler.chat
        reopened = {
            place: [*request.prompt_ids, *chat.encode_answer(verdict.text + _REMINDER)]
            for place, (request, verdict) in enumerate(zip(requests, verdicts, strict=True))
            if not verdict.is_cut and omits_score(verdict.text)
        }
        reopened = {place: ids for place, ids in reopened.items() if len(ids) + _SCORE_TOKENS <= self._sampler.context}
        endings = self._sampler.complete(
            list(map(Request, reopened.values())), SamplingParams(_SCORE_TOKENS, temperature=0)
        )
        completed = {
            place: Verdict(verdicts[place].text + _REMINDER + group[0].text(chat), is_cut=False, was_reminded=True)
            for place, group in zip(reopened, endings, strict=True)
        }
        return [completed.get(place, verdict) for place, verdict in enumerate(verdicts)]


def _room(context: int, max_new_tokens: int) -> int:
    if max_new_tokens >= context:
        raise InputError(f"A verdict of {max_new_tokens} tokens (max_new_tokens) fills the context of {context}.")
    return context - max_new_tokens


def check_judge(source: ModelSource, max_new_tokens: int) -> None:
    """All that can be checked without loading weights."""
    source.tokenizer()
    source.skeleton(AutoModelForCausalLM)
    source.check_weight_files()
    _room(context_length(source.config), max_new_tokens)
