"""A batch sampled under the clock: in this process, from servers, or as episodes of several turns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ding_rlhf.bench.rollout.batch import Batch, Measurement
from ding_rlhf.bench.rollout.job import Job
from ding_rlhf.data.messages import Messages
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.envs.chat import Draw
from ding_rlhf.generation import Completion, LocalSampler, Request, SamplingParams
from ding_rlhf.generation.protocol import MultiTurnSampler, MultiTurnSession, Token

if TYPE_CHECKING:
    from ding_rlhf.generation.servers import ServerSampler


def sample_batch(job: Job, draws: Sequence[Draw], measured: Measurement) -> Batch:
    sampler, n = job.sampler, job.cfg.collect.answers_per_question
    requests = [Request(draw.ids, n, stable_key(job.cfg.seed, "train", draw.number)) for draw in draws]
    if job.cfg.env is not None:
        responses = _in_episodes(job, draws, measured)
    elif isinstance(sampler, LocalSampler):
        responses = [
            [answer.text(sampler.chat, draw.ids if sampler.chat.is_plain(draw.row.prompt) else ()) for answer in group]
            for draw, group in zip(draws, _in_process(sampler, requests, job.params, measured), strict=True)
        ]
    else:
        responses = _from_servers(sampler, requests, job.params, measured)
    if not isinstance(sampler, LocalSampler):
        measured.retries = int(sampler.metrics()["sampler/retries"])
    return Batch(measured, [_question(draw.row.prompt) for draw in draws], responses)


def _question(prompt: str | Messages) -> str:
    if isinstance(prompt, str):
        return prompt
    return next((turn for turn in reversed(prompt) if turn["role"] == "user"), prompt[-1]).get("content") or ""


def _in_process(
    sampler: LocalSampler, requests: Sequence[Request], params: SamplingParams, measured: Measurement
) -> list[list[Completion]]:
    first: dict[tuple[int, int], float] = {}

    def watch(token: Token) -> None:
        now = time.perf_counter() - began
        first.setdefault((token.prompt, token.answer), now)
        if token.finish_reason:
            measured.ended.append(now)

    began = time.perf_counter()
    groups = sampler.complete(requests, params, watch)
    measured.seconds = time.perf_counter() - began
    measured.first_token, measured.latency = list(first.values()), measured.ended
    measured.lengths = [[len(answer.ids) for answer in group] for group in groups]
    measured.finish_reasons.update(answer.finish_reason for group in groups for answer in group)
    return groups


def _from_servers(
    sampler: ServerSampler, requests: Sequence[Request], params: SamplingParams, measured: Measurement
) -> list[list[str]]:
    began = time.perf_counter()
    groups = sampler.stream(requests, params)
    waited, tried = time.perf_counter() - began, [answer for group in groups for answer in group]
    start = min(answer.started for answer in tried)  # the servers are checked before each batch, which is not timed
    measured.seconds = max(answer.ended for answer in tried) - start or waited
    measured.errors.update(answer.error for answer in tried if answer.error is not None)
    groups = [[answer for answer in group if answer.error is None] for group in groups]
    answers = [answer for group in groups for answer in group]
    measured.lengths = [[answer.tokens for answer in group] for group in groups]
    measured.first_token = [each.first_token - each.started for each in answers if each.first_token is not None]
    measured.latency = [answer.ended - answer.started for answer in answers]
    measured.ended = [answer.ended - start for answer in answers]
    measured.finish_reasons.update(str(answer.finish_reason) for answer in answers)
    measured.answers_by_url.update(answer.url for answer in answers)
    return [[answer.text for answer in group] for group in groups]


def _in_episodes(job: Job, draws: Sequence[Draw], measured: Measurement) -> list[list[str]]:
    n, began = job.cfg.collect.answers_per_question, time.perf_counter()
    clock: Any = _TurnClock(job.sampler)
    played = job.env.play(clock, draws, n, job.params, "train")
    measured.seconds = time.perf_counter() - began
    measured.latency = measured.ended = [moment - began for moment in clock.last_turns.values()]
    measured.lengths = played.mask.sum(1).view(-1, n).tolist()
    measured.finish_reasons.update(played.finish_reasons)
    return [played.responses[start : start + n] for start in range(0, len(played), n)]


class _TurnClock:
    """Stands for a sampler and for its dialogues, and notes when each one's latest turn ended."""

    _inner: MultiTurnSession

    def __init__(self, sampler: MultiTurnSampler) -> None:
        self._sampler, self.chat, self.context = sampler, sampler.chat, sampler.context
        self.last_turns: dict[int, float] = {}

    @contextlib.contextmanager
    def multi_turn(self, params: SamplingParams) -> Iterator[_TurnClock]:
        with self._sampler.multi_turn(params) as self._inner:
            yield self

    def advance(self) -> list[tuple[int, Completion]]:
        turns = self._inner.advance()
        self.last_turns |= dict.fromkeys((number for number, _ in turns), time.perf_counter())
        return turns

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)
