"""Answers in flight on the pool's loop, as the caller's thread sees them."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future

from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import Completion, Request, SamplingParams, check_fits
from ding_rlhf.generation.servers.pool import Route, ServerPool, Trip, fatal
from ding_rlhf.generation.servers.turn import Turn
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.model import work

_MOMENT = 0.02  # seconds


class ServerDialogues:
    """Each turn sends its whole prefix, to the server that had the turn before if that has room."""

    def __init__(
        self,
        pool: ServerPool,
        vocabulary: Vocabulary,
        context: int,
        params: SamplingParams,
        interrupted: threading.Event,
        needs_log_probs: bool,
        is_timed: bool,
    ) -> None:
        self._pool, self._vocabulary, self._context, self._params = pool, vocabulary, context, params
        self._interrupted, self._needs_log_probs, self._is_timed = interrupted, needs_log_probs, is_timed
        self._numbers = itertools.count()
        self._turns: dict[int, Turn] = {}
        self._running: dict[Future[None], int] = {}
        self._done: queue.SimpleQueue[Future[None]] = queue.SimpleQueue()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def begin(self, request: Request) -> list[int]:
        if request.n < 1:
            raise InputError(f"n must be 1 or more, but is {request.n}.")
        numbers, route = [next(self._numbers) for _ in range(request.n)], Route()
        for answer, number in enumerate(numbers):
            self._start(number, [int(token) for token in request.prompt_ids], stable_key(request.key, answer), route)
        return numbers

    def reply(self, dialogue: int, ids: Sequence[int]) -> None:
        last = self._turns[dialogue]
        self._start(dialogue, [*last.prompt, *last.ids, *ids], last.key, last.trip.route)

    def end(self, dialogue: int) -> None:
        del self._turns[dialogue]

    def advance(self) -> list[tuple[int, Completion]]:
        turns = self.ended()
        for _, turn in turns:
            if turn.error is not None:
                raise fatal("A request failed for good", turn.error)
        return [(number, turn.completion()) for number, turn in turns]

    def ended(self) -> list[tuple[int, Turn]]:
        """Wait for a moment, and return the turns that have finished or failed."""
        if self._interrupted.is_set():
            raise CancelledError
        turns: list[tuple[int, Turn]] = []
        with work.phase("sampling") as sampling:
            while self._running:
                try:
                    future = self._done.get(block=not turns, timeout=_MOMENT)
                except queue.Empty:
                    break
                number = self._running.pop(future)
                future.result()
                turns.append((number, self._turns[number]))
            sampling.tokens += sum(turn.tokens for _, turn in turns if turn.error is None)
        return turns

    def cancel(self) -> None:
        for future in self._running:
            future.cancel()

    def _start(self, number: int, prompt: list[int], key: int, route: Route) -> None:
        check_fits(prompt, self._params.max_new_tokens, number + 1, self._context, self._vocabulary.embedded)
        trip = Trip(route, self._needs_log_probs)
        turn = self._turns[number] = Turn(prompt, key, self._params, self._vocabulary, trip)
        future = self._pool.start(turn.sample(self._pool, self._is_timed))
        self._running[future] = number
        future.add_done_callback(self._done.put)
