"""One answer from the servers, which ends by our own stop conditions and not by theirs."""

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
from ding_rlhf.generation.servers.backend import GenerateRequest, GenerateResponse
from ding_rlhf.generation.servers.pool import Routing, ServerPool
from ding_rlhf.generation.servers.verification import Vocabulary
from ding_rlhf.net.client import RequestError

_MOST_STALLS = 8  # requests that add no token, before the answer fails


class PendingCompletion:
    """An answer being sampled. Tokens past our stop are dropped, and a server that stops early is asked to go on.

    Attributes:
        tokens: How many the server has drawn. Text that we had to tokenise ourselves may have another number of `ids`.
        finish_reason: None until the answer has ended.
        error: Why it failed after all retries, or None.
        first_token_time: By `time.perf_counter`, as is `end_time`.
    """

    def __init__(
        self, prompt: Sequence[int], key: int, params: SamplingParams, vocabulary: Vocabulary, routing: Routing
    ) -> None:
        self.prompt, self.key, self.routing, self._vocabulary = prompt, key, routing, vocabulary
        stop_ids = sorted(token for token in {*vocabulary.stop_ids, *params.stop_ids} if 0 <= token < vocabulary.size)
        self._params = dataclasses.replace(params, stop_ids=stop_ids)
        # The length limit applies to `tokens`, so it is checked here and not there.
        self._stops = StopConditions(sys.maxsize, stop_ids, params.stop_strings, vocabulary.chat, params.min_new_tokens)
        self.ids: list[int] = []
        self.log_probs: list[float] = []
        self.tokens, self.end_time = 0, 0.0
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None
        self.first_token_time: float | None = None

    def result(self) -> Completion:
        """Return the finished answer. Log-probs that the server could not give are NaN."""
        assert self.finish_reason is not None
        return Completion(self.ids, self.log_probs, self.finish_reason)

    async def sample(self, pool: ServerPool, is_timed: bool) -> None:
        """Send requests until the answer ends or fails. A timed answer is streamed, and has no log-probs."""
        stalls = 0
        try:
            while self.finish_reason is None:
                before = self.tokens
                response = await pool.send(self._next_request(stalls, is_timed), self.routing)
                self.first_token_time = self.first_token_time or response.first_token_time
                if response.has_ids:
                    self._add_ids(response)
                else:
                    self._add_text(response, can_continue=pool.backend.uses_token_ids)
                stalls += self.tokens == before
                if stalls > _MOST_STALLS:
                    cause = f"keeps drawing tokens that it may not, such as {response.ids[:1]}"
                    raise RequestError(f"{self.routing.url} {cause}")
        except RequestError as error:
            self.error = error
        self.end_time = time.perf_counter()

    def _next_request(self, stalls: int, is_timed: bool) -> GenerateRequest:
        most = self._params.max_new_tokens - self.tokens
        least = min(max(self._params.min_new_tokens - self.tokens, 0), most)
        return GenerateRequest(
            [*self.prompt, *self.ids],
            dataclasses.replace(self._params, max_new_tokens=most, min_new_tokens=least),
            seed=stable_key(self.key, len(self.prompt) + self.tokens, stalls) % 2**31,
            log_probs=not is_timed,
            stream=is_timed,
            has_ended=lambda more: self._stops.finish_reason(self.prompt, [*self.ids, *more]) is not None,
        )

    def _add_ids(self, response: GenerateResponse) -> None:
        """Take ids up to the first that we would have masked. Resampling there gives the masked distribution."""
        for token, log_prob in zip(response.ids, response.log_probs or [math.nan] * len(response.ids), strict=True):
            stops_early = token in self._params.stop_ids and self.tokens < self._params.min_new_tokens
            if self.finish_reason or token >= self._vocabulary.size or stops_early:
                return
            self._append(token, log_prob)
            self.tokens += 1
            is_full = self.tokens == self._params.max_new_tokens
            self.finish_reason = self._stops.finish_reason(self.prompt, self.ids) or ("length" if is_full else None)

    def _add_text(self, response: GenerateResponse, can_continue: bool) -> None:
        """Tokenise a response that lacks ids, and add the end token that its text leaves out."""
        chat, known = self._vocabulary.chat, len(self.ids)
        preceding = chat.decode([*self.prompt, *self.ids][-8:], specials=True)
        for token in chat.encode_answer(response.text, after=preceding):
            self._append(token)
            self.finish_reason = self._stops.finish_reason(self.prompt, self.ids)
            if self.finish_reason:
                self.tokens += len(self.ids) - known
                return
        if (response.is_stopped or not self.ids) and self._vocabulary.stop_ids:
            self._append(self._vocabulary.stop_ids[0])
            self.finish_reason = "stop"
        self.tokens += response.tokens or len(self.ids) - known
        if self.tokens >= self._params.max_new_tokens or response.is_stopped or not can_continue:
            self.finish_reason = self.finish_reason or "length"

    def _append(self, token: int, log_prob: float = math.nan) -> None:
        self.ids.append(token)
        self.log_probs.append(min(log_prob, 0.0))
