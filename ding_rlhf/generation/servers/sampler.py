from __future__ import annotations

import concurrent.futures
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ding_rlhf.data.batch import FinishReason
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.generation.protocol import Completion, Request, SamplingParams, check_fits, check_ids
from ding_rlhf.generation.servers.dialogues import ServerDialogues
from ding_rlhf.generation.servers.pool import ServerPool
from ding_rlhf.generation.servers.server import Wanted, sentence
from ding_rlhf.generation.servers.turn import Turn
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.model.loading import ModelSource, context_length

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimedAnswer:
    """Times are seconds since `stream` was called. One that failed for good has an `error`, and no tokens."""

    text: str
    tokens: int
    finish_reason: FinishReason | None
    started: float  # when its first try was sent
    first_token: float | None
    ended: float
    url: str
    error: str | None


class PoolSampler:
    """Samples from servers that serve what is `wanted`. Log-probs that they cannot give are NaN, or else refused."""

    def __init__(
        self,
        pool: ServerPool,
        wanted: Wanted,
        chat: ChatFormat,
        context: int,
        needs_log_probs: bool = False,
        interrupted: threading.Event | None = None,
    ) -> None:
        self.pool, self.wanted, self.chat, self.context = pool, wanted, chat, context
        self._needs_log_probs, self._interrupted = needs_log_probs, interrupted or threading.Event()
        self._has_warned = False

    def connect(self) -> None:
        """Reach and check the servers now. Sampling does so too."""
        with self._serving():
            pass

    def complete(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        self._check(requests, params)
        with self.multi_turn(params) as dialogues:
            groups, done = [dialogues.begin(request) for request in requests], dict[int, Completion]()
            while dialogues.busy:
                done.update(dialogues.advance())
        answers = [[done[number] for number in group] for group in groups]
        if params.temperature and not self.pool.dialect.reads_ids:
            self._warn_if_greedy(answers)
        return answers

    def _warn_if_greedy(self, groups: list[list[Completion]]) -> None:
        """OpenAI's API cannot turn sampling on, and some servers leave that to the model's generation config."""
        distinct = {len({tuple(answer.ids) for answer in group}) for group in groups if len(group) > 1}
        if distinct == {1} and not self._has_warned:
            self._has_warned = True
            log.warning("Each prompt's answers are all the same. The server may be ignoring the temperature.")

    def stream(self, requests: Sequence[Request], params: SamplingParams) -> list[list[TimedAnswer]]:
        """For measuring: each answer is streamed, without log-probs, and a failure is a value."""
        began = time.perf_counter()
        self._check(requests, params)
        with self._dialogues(params, is_timed=True) as dialogues:
            groups, done = [dialogues.begin(request) for request in requests], dict[int, Turn]()
            while dialogues.busy:
                done.update(dialogues.ended())
        return [[self._timed(done[number], began) for number in group] for group in groups]

    @contextmanager
    def multi_turn(self, params: SamplingParams) -> Iterator[ServerDialogues]:
        self._check([], params)
        with self._dialogues(params, is_timed=False) as dialogues:
            yield dialogues

    def metrics(self) -> dict[str, float]:
        return self.pool.metrics()

    def _check(self, requests: Sequence[Request], params: SamplingParams) -> None:
        vocabulary = self.wanted.vocabulary
        self.pool.check_supported(params, vocabulary.stop_ids)
        check_ids(params.stop_ids, vocabulary.size, "stop_ids")
        for number, request in enumerate(requests, 1):
            check_fits(request.prompt_ids, params.max_new_tokens, number, self.context, vocabulary.embedded)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        with self.pool.serving(self.wanted) as opening:
            while not concurrent.futures.wait([opening], 0.1).done:
                if self._interrupted.is_set():
                    raise concurrent.futures.CancelledError
            opening.result()
            yield

    @contextmanager
    def _dialogues(self, params: SamplingParams, is_timed: bool) -> Iterator[ServerDialogues]:
        dialogues = ServerDialogues(
            self.pool, self.wanted.vocabulary, self.context, params, self._interrupted, self._needs_log_probs, is_timed
        )
        with self._serving():
            try:
                yield dialogues
            finally:
                dialogues.cancel()

    def _timed(self, turn: Turn, began: float) -> TimedAnswer:
        started, ended, url = (turn.trip.started or turn.ended) - began, turn.ended - began, turn.trip.url
        if turn.error is not None:
            return TimedAnswer("", 0, None, started, None, ended, url, sentence(turn.error))
        text, first = turn.completion().text(self.chat, turn.prompt), (turn.first_token or turn.ended) - began
        return TimedAnswer(text, turn.tokens, turn.finish_reason, started, first, ended, url, None)


class ServerSampler(PoolSampler):
    """Samples from whatever weights the servers hold. Of `model`, a hub id or a folder, it reads no weights."""

    def __init__(
        self,
        pool: ServerPool,
        model: str | os.PathLike[str],
        *,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        source = ModelSource(model, trust_remote_code)
        chat = ChatFormat(source.tokenizer(), chat_template, chat_template_kwargs, system_prompt)
        context = context_length(source.config) - pool.dialect.context_margin
        super().__init__(pool, Wanted(Vocabulary.of(source, chat.copy())), chat, context)
