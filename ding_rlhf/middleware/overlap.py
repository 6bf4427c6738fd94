"""Sampling the next batches while the learner trains on this one."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.distributed import group, ranks
from ding_rlhf.envs.chat import Draw
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Middleware, OnlineRLContext, Task
from ding_rlhf.generation.protocol import DetachedSampler
from ding_rlhf.middleware.collector import ChatCollector, Drawn
from ding_rlhf.model import work


def overlapped(collector: ChatCollector, max_lag: int = 1) -> Middleware:
    """Runs `collector` on a thread, so that a batch is sampled by weights at most `max_lag` iterations old.

    It keeps the collector's name and state, so a run may be resumed with or without it.
    """
    if max_lag < 1:
        raise InputError(f"max_lag must be 1 or more, but is {max_lag}.")
    if not isinstance(collector, ChatCollector) or type(collector).__call__ is not ChatCollector.__call__:
        raise InputError("overlapped takes a ChatCollector. A subclass may change `play`, but not `__call__`.")
    if not hasattr(sampler := collector.policy.sampler, "detached"):
        raise InputError(f"Overlap needs a sampler with `detached`; {type(sampler).__name__} has none.")
    return _Overlapped(collector, max_lag)


class _Share(NamedTuple):
    """What one rank sampled of a batch."""

    batch: EpisodeBatch | None
    env_wait: float | None
    done: work.Ledger


class _InFlight(NamedTuple):
    state_before: dict[str, Any]  # the collector's, from which these prompts would be drawn again
    drawn: Drawn
    share: Future[_Share]


class _Overlapped:
    """Prompts are drawn, weights captured and shares gathered on the loop's thread. The other one only samples."""

    def __init__(self, collector: ChatCollector, max_lag: int) -> None:
        self.__name__, self.reads, self.writes = type(collector).__name__, collector.reads, collector.writes
        self._collector, self._max_lag = collector, max_lag
        self._in_flight: deque[_InFlight] = deque()
        self._running: tuple[ThreadPoolExecutor, DetachedSampler] | None = None

    def attach(self, task: Task) -> None:
        task.on("exit", lambda ctx: self._stop())  # first, since the collector then closes its env
        self._collector.attach(task)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if not self._in_flight:
            self._fill(1)
        due = self._in_flight[0]
        shares = ranks.gather_within_deadline(lambda: due.share.result()[:2], "sampling")
        self._in_flight.popleft()
        work.add(due.share.result().done)
        batch = _whole([batch for batch, _ in shares if batch is not None])
        self._collector.deliver(ctx, due.drawn, batch, due.share.result().env_wait)
        if len(batch):
            ctx.metrics["policy/lag"] = self._collector.policy.engine.steps - float(batch.policy_versions.min())
        left = self._max_lag if ctx.last_iteration is None else ctx.last_iteration - ctx.iteration
        if not self._collector.env.exhausted or self._in_flight:
            self._fill(min(self._max_lag, left))

    def _fill(self, count: int) -> None:
        """Hand the thread the weights as they are now, and prompts until `count` batches are in flight."""
        collector = self._collector
        if not count:
            return
        new: list[tuple[dict[str, Any], Drawn]] = []
        while (held := len(self._in_flight) + len(new)) < count and not (held and collector.env.exhausted):
            new.append((collector.state_dict(), collector.draw()))
        if self._running is None:  # after the first draw, which settles the chat template that the thread copies
            self._running = ThreadPoolExecutor(1, "overlap"), collector.policy.sampler.detached()  # type: ignore[attr-defined]
        thread, sampler = self._running
        sampler.capture(collector.policy.engine.steps)
        for before, drawn in new:
            mine = self._my_draws(drawn.draws, sampler.shared)
            self._in_flight.append(_InFlight(before, drawn, thread.submit(self._sample, sampler, mine)))

    def _my_draws(self, draws: list[Draw], is_shared: bool) -> list[Draw] | None:
        if is_shared or not draws:
            return draws if ranks.is_main() else None
        answers = self._collector.answers * self._collector.params.max_new_tokens
        mine = ranks.balance([len(draw.ids) + answers for draw in draws], ranks.world_size())[ranks.rank()]
        return [draws[index] for index in mine] or None

    def _sample(self, detached: DetachedSampler, draws: list[Draw] | None) -> _Share:
        with group.single_rank(), work.separate_ledger() as done:
            if draws is None:
                return _Share(None, None, done)
            with detached.latest() as (sampler, version):
                return _Share(self._collector.play(sampler, draws, version), self._collector.env.waited, done)

    def _stop(self) -> None:
        """The prompts in flight go back, for a later run in this process."""
        running, self._running = self._running, None
        if self._in_flight:
            self._collector.load_state_dict(self._in_flight[0].state_before)
            self._in_flight.clear()
        if running is not None:
            thread, sampler = running
            thread.shutdown(wait=False, cancel_futures=True)
            sampler.interrupt()
            self._collector.env.interrupt()
            thread.shutdown()

    def state_dict(self) -> dict[str, Any]:
        """From before the prompts in flight, so that a resume draws them again."""
        return self._in_flight[0].state_before if self._in_flight else self._collector.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._collector.load_state_dict(state)


def _whole(shares: Sequence[EpisodeBatch]) -> EpisodeBatch:
    batch = shares[0]
    if len(shares) > 1:
        batch = EpisodeBatch.concat(shares)
        batch = batch.select(batch.group_ids.argsort(stable=True))
        batch.env_counts = {name: counts.nan_to_num() for name, counts in batch.env_counts.items()}
    batch.sampled_apart = True
    return batch
