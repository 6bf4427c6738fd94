"""One answer from the servers, ended by our own stop rules and not by theirs."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from collections.abc import Sequence

from ding_rlhf.data.batch import FinishReason
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.generation.protocol import Completion, SamplingParams
from ding_rlhf.generation.sequence import StopConditions
from ding_rlhf.generation.servers.backend import Ask, Reply
from ding_rlhf.generation.servers.pool import ServerPool, Trip
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.net.client import RequestError

_MOST_STALLS = 8


class Turn:
    """What a server writes past our stop is dropped. Where it stops sooner than we would, it is asked to go on."""

    def __init__(
        self, prompt: Sequence[int], key: int, params: SamplingParams, vocabulary: Vocabulary, trip: Trip
    ) -> None:
        self.prompt, self.key, self.trip, self._vocabulary = prompt, key, trip, vocabulary
        stop_ids = sorted(token for token in {*vocabulary.stop_ids, *params.stop_ids} if 0 <= token < vocabulary.size)
        self._params = dataclasses.replace(params, stop_ids=stop_ids)
        stops = self._params.stop_ids, params.stop_strings
        self._rules = StopConditions(sys.maxsize, *stops, vocabulary.chat, params.min_new_tokens)  # we count the length
        self.ids: list[int] = []
        self.log_probs: list[float] = []
        self.tokens = 0  # that the server drew; text that we had to encode again may have another number of ids
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None
        self.first_token: float | None = None  # by `time.perf_counter`
        self.ended = 0.0

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(self.ids, self.log_probs, self.finish_reason)

    async def sample(self, pool: ServerPool, is_timed: bool) -> None:
        try:
            await self._sample(pool, is_timed)
        except RequestError as error:
            self.error = error
        self.ended = time.perf_counter()

    async def _sample(self, pool: ServerPool, is_timed: bool) -> None:
        stalls = 0
        while self.finish_reason is None:
            before, reply = self.tokens, await pool.send(self._ask(stalls, is_timed), self.trip)
            self.first_token = self.first_token or reply.first_token
            if reply.has_ids:
                self._take_ids(reply)
            else:
                self._take_text(reply, may_go_on=pool.dialect.reads_ids)
            stalls += self.tokens == before
            if stalls > _MOST_STALLS:
                raise RequestError(f"{self.trip.url} keeps drawing tokens that it may not, such as {reply.ids[:1]}")

    def _ask(self, stalls: int, is_timed: bool) -> Ask:
        most = self._params.max_new_tokens - self.tokens
        least = min(max(self._params.min_new_tokens - self.tokens, 0), most)
        return Ask(
            [*self.prompt, *self.ids],
            dataclasses.replace(self._params, max_new_tokens=most, min_new_tokens=least),
            seed=stable_key(self.key, len(self.prompt) + self.tokens, stalls) % 2**31,
            log_probs=not is_timed,
            stream=is_timed,
            has_ended=lambda more: self._rules.finish_reason(self.prompt, [*self.ids, *more]) is not None,
        )

    def _take_ids(self, reply: Reply) -> None:
        """Drawing again after a token that we would have masked gives the masked distribution."""
        for token, log_prob in zip(reply.ids, reply.log_probs or [math.nan] * len(reply.ids), strict=True):
            is_early = token in self._params.stop_ids and self.tokens < self._params.min_new_tokens
            if self.finish_reason or token >= self._vocabulary.size or is_early:
                return
            self._add(token, log_prob)
            self.tokens += 1
            is_full = self.tokens == self._params.max_new_tokens
            self.finish_reason = self._rules.finish_reason(self.prompt, self.ids) or ("length" if is_full else None)

    def _take_text(self, reply: Reply, may_go_on: bool) -> None:
        chat, known = self._vocabulary.chat, len(self.ids)
        for token in chat.encode_answer(reply.text, after=chat.decode([*self.prompt, *self.ids][-8:], specials=True)):
            self._add(token)
            if reason := self._rules.finish_reason(self.prompt, self.ids):
                self.finish_reason, self.tokens = reason, self.tokens + len(self.ids) - known
                return
        if (reply.is_stopped or not self.ids) and self._vocabulary.stop_ids:
            self._add(self._vocabulary.stop_ids[0])
            self.finish_reason = "stop"
        self.tokens += reply.tokens or len(self.ids) - known
        if self.tokens >= self._params.max_new_tokens or reply.is_stopped or not may_go_on:
            self.finish_reason = self.finish_reason or "length"

    def _add(self, token: int, log_prob: float = math.nan) -> None:
        self.ids.append(token)
        self.log_probs.append(min(log_prob, 0.0))
