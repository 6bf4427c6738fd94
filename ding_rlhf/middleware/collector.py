"""The steps that sample each iteration's rollouts: `ChatCollector`, and `overlapped`, which runs one on a thread."""

import dataclasses
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.distributed import ranks
from ding_rlhf.envs.chat import ChatEnv, Draw, room_for_prompt
from ding_rlhf.errors import InputError, check_at_least
from ding_rlhf.framework import Middleware, OnlineRLContext, Task
from ding_rlhf.generation import Sampler, SamplingParams
from ding_rlhf.generation.protocol import DetachedSampler
from ding_rlhf.middleware.control import stop_together
from ding_rlhf.model import work
from ding_rlhf.monitoring.symptoms import repetition
from ding_rlhf.policy import LanguagePolicy


class PromptBatch(NamedTuple):
    """One iteration's prompts, and the position in the data after them."""

    draws: list[Draw]
    overlong: Counter[str]  # how many prompts were "cut" or "skipped" for their length
    epoch: float
    is_last: bool  # whether the data is used up


class ChatCollector:
    """The step that samples answers to the env's next prompts, and puts them in `ctx.train_data`.

    Args:
        n_prompts: How many prompts each iteration takes.
        answers_per_question: How many answers are sampled for each: GRPO's group size.
        **sampling: Fields of `SamplingParams`, such as `max_new_tokens` and `temperature`.
    """

    reads = ()
    writes = ("train_data",)

    def __init__(
        self,
        policy: LanguagePolicy,
        env: ChatEnv,
        n_prompts: int = defaults.N_PROMPTS,
        answers_per_question: int = 1,
        **sampling: Any,
    ) -> None:
        check_at_least(1, n_prompts=n_prompts, answers_per_question=answers_per_question)
        self.policy, self.env, self.n_prompts, self.answers = policy, env, n_prompts, answers_per_question
        policy.training_env = env
        policy.sampling = SamplingParams(**sampling)
        self.params = dataclasses.replace(policy.sampling, for_training=True)
        room_for_prompt(policy.sampler.context, self.params.max_new_tokens)

    def attach(self, task: Task) -> None:
        """Open and close the env with the run, and end the run when the data is used up."""
        task.on("restore", lambda ctx: self.env.open())
        task.on("exit", lambda ctx: self.env.close())
        task.on("depends_on", lambda parts: parts.update({"the training data": self.env.prompts, "the env": self.env}))
        task.on("start", self._stop_if_exhausted)
        task.on("report", stop_together)
        task.on("report", self._add_server_metrics)

    def _add_server_metrics(self, ctx: OnlineRLContext) -> None:
        if ctx.metrics and hasattr(self.policy.sampler, "metrics"):
            ctx.metrics |= self.policy.sampler.metrics()

    def _stop_if_exhausted(self, ctx: OnlineRLContext) -> None:
        ctx.is_last = ctx.is_last or self.env.exhausted

    def __call__(self, ctx: OnlineRLContext) -> None:
        sampler, prompts = self.policy.sampler, self.draw()
        batch = self.play(sampler, prompts.draws, self.policy.engine.steps)
        batch.sampled_apart = getattr(sampler, "off_policy", False)
        self.deliver(ctx, prompts, batch, self.env.waited)

    def draw(self) -> PromptBatch:
        """Take the next prompts from the env."""
        draws, overlong = self.env.draw(self.n_prompts, self.policy.sampler, self.params)
        return PromptBatch(draws, overlong, self.env.epoch, self.env.exhausted)

    def play(self, sampler: Sampler, draws: Sequence[Draw], version: int) -> EpisodeBatch:
        """Sample the answers to some prompts. `version` counts the optimizer steps behind the sampler's weights."""
        batch = self.env.play(sampler, draws, self.answers, self.params, "train")
        batch.policy_versions.fill_(version)
        if self.params.needs_masks and len(batch) and batch.sampling_masks is None:
            raise InputError(
                f"{type(sampler).__name__} or {type(self.env).__name__} gives no sampling masks, which training "
                "with top_p, top_k, min_new_tokens or repetition_penalty needs. Leave those out."
            )
        return batch

    def deliver(self, ctx: OnlineRLContext, prompts: PromptBatch, batch: EpisodeBatch, env_wait: float | None) -> None:
        """Put a sampled batch in the context, and update the counts and metrics."""
        ctx.train_data = batch
        # An env drops a group if the prompt that its reset() wrote is too long.
        prompts.overlong["skipped"] += len(prompts.draws) - len(batch.group_ids.unique())
        ctx.env_step += len(batch)
        ctx.env_episode += len(batch)
        ctx.metrics |= {**answer_metrics(batch, prompts.overlong), "data/epoch": prompts.epoch}
        if env_wait is not None:
            ctx.metrics["time/env_wait"] = env_wait
        ctx.is_last = ctx.is_last or prompts.is_last

    def state_dict(self) -> dict[str, int]:
        """Return the position in the data."""
        return self.env.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.env.load_state_dict(state)


def answer_metrics(batch: EpisodeBatch, overlong: Counter[str]) -> dict[str, float]:
    """Return the metrics of a batch that need no reward: lengths, token counts, repetition and the env's counts."""
    lengths = batch.mask.sum(1).tolist()
    metrics: dict[str, float] = {"tokens/response": sum(lengths), "tokens/prompt": sum(map(len, batch.prompt_ids))}
    if lengths:
        metrics["length/mean"], metrics["length/max"] = sum(lengths) / len(lengths), max(lengths)
        metrics["length/truncated"] = batch.finish_reasons.count("length") / len(lengths)
        metrics |= repetition(batch.response_ids, batch.mask)
    if lengths and batch.env_counts:
        metrics |= {f"env/{name}": float(counts.double().nansum()) for name, counts in batch.env_counts.items()}
        for reason in ("max_turns", "context", "timeout"):
            metrics[f"env/ended_by/{reason}"] = batch.finish_reasons.count(reason)
        metrics["env/turns/mean"] = metrics["env/turns"] / len(lengths)
        metrics["tokens/env"] = int(batch.lengths.sum()) - sum(lengths)
    metrics["data/rows"] = len(batch.group_ids.unique())
    return metrics | {"data/cut": overlong["cut"], "data/skipped": overlong["skipped"]}


def overlapped(collector: ChatCollector, max_lag: int = 1) -> Middleware:
    """Return a step that runs `collector` on a thread, ahead of the learner. Its batches are off-policy.

    No batch is sampled by weights more than `max_lag` iterations old. The step keeps the collector's name and state, so
    a run may be resumed with or without it.
    """
    check_at_least(1, max_lag=max_lag)
    if not isinstance(collector, ChatCollector) or type(collector).__call__ is not ChatCollector.__call__:
        raise InputError("overlapped takes a ChatCollector. A subclass may change `play`, but not `__call__`.")
    sampler = collector.policy.sampler
    if not hasattr(sampler, "detached"):
        raise InputError(f"Overlap needs a sampler with `detached`; {type(sampler).__name__} has none.")
    return _Overlapped(collector, max_lag)


class _Share(NamedTuple):
    """One rank's part of a sampled batch."""

    batch: EpisodeBatch | None  # None if the rank had no prompts
    env_wait: float | None  # seconds
    ledger: work.Ledger  # the work that it took, for the speed metrics


class _InFlight(NamedTuple):
    """A batch whose prompts have been handed to the thread."""

    state_before: dict[str, Any]  # the collector's, from which these prompts would be drawn again
    prompts: PromptBatch
    share: Future[_Share]


class _Overlapped:
    """The main thread draws prompts, snapshots the weights and talks to other ranks. The other thread only samples."""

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
            self._submit(1)
        due = self._in_flight[0]
        shares = ranks.gather_within_deadline(lambda: due.share.result().batch, "sampling")
        self._in_flight.popleft()
        work.add(due.share.result().ledger)
        batch = _join_shares([share for share in shares if share is not None])
        self._collector.deliver(ctx, due.prompts, batch, due.share.result().env_wait)
        if len(batch):
            ctx.metrics["policy/lag"] = self._collector.policy.engine.steps - float(batch.policy_versions.min())
        left = self._max_lag if ctx.last_iteration is None else ctx.last_iteration - ctx.iteration
        if not self._collector.env.exhausted or self._in_flight:
            self._submit(min(self._max_lag, left))

    def _submit(self, count: int) -> None:
        """Give the thread the current weights, and more prompts until `count` batches are in flight."""
        collector = self._collector
        if not count:
            return
        new: list[tuple[dict[str, Any], PromptBatch]] = []
        for ahead in range(len(self._in_flight), count):
            if ahead and collector.env.exhausted:
                break
            new.append((collector.state_dict(), collector.draw()))
        if self._running is None:  # after the first draw, which settles the chat template that the thread copies
            self._running = ThreadPoolExecutor(1, "overlap"), collector.policy.sampler.detached()  # type: ignore[attr-defined]
        thread, sampler = self._running
        sampler.capture(collector.policy.engine.steps)
        for state_before, prompts in new:
            mine = self._my_draws(prompts.draws, sampler.shared)
            self._in_flight.append(_InFlight(state_before, prompts, thread.submit(self._sample, sampler, mine)))

    def _my_draws(self, draws: list[Draw], is_shared: bool) -> list[Draw] | None:
        """Return this rank's share of the prompts, if any. Rank 0 takes all if the ranks share one sampler."""
        if is_shared or not draws:
            return draws if ranks.is_main() else None
        new_tokens = self._collector.answers * self._collector.params.max_new_tokens
        mine = ranks.balance([len(draw.ids) + new_tokens for draw in draws], ranks.world_size())[ranks.rank()]
        return [draws[index] for index in mine] or None

    def _sample(self, detached: DetachedSampler, draws: list[Draw] | None) -> _Share:
        """Sample this rank's share, on the thread."""
        with ranks.single_rank(), work.separate_ledger() as ledger:
            if draws is None:
                return _Share(None, None, ledger)
            with detached.latest() as (sampler, version):
                return _Share(self._collector.play(sampler, draws, version), self._collector.env.waited, ledger)

    def _stop(self) -> None:
        """End the thread, and give back the prompts in flight, for a later run in this process."""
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
        """Return the collector's state from before the prompts in flight, so that a resume draws them again."""
        return self._in_flight[0].state_before if self._in_flight else self._collector.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._collector.load_state_dict(state)


def _join_shares(shares: Sequence[EpisodeBatch]) -> EpisodeBatch:
    """Return the ranks' shares as one off-policy batch, in the order in which the prompts were drawn."""
    batch = shares[0]
    if len(shares) > 1:
        batch = EpisodeBatch.concat(shares)
        batch = batch.select(batch.group_ids.argsort(stable=True))
        batch.env_counts = {name: counts.nan_to_num() for name, counts in batch.env_counts.items()}
    batch.sampled_apart = True
    return batch
