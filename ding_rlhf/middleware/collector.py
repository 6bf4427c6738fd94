from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.envs.chat import ChatEnv, Draw, room_for_prompt
from ding_rlhf.errors import InputError
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.generation import Sampler, SamplingParams
from ding_rlhf.middleware.control import stop_together
from ding_rlhf.monitoring.symptoms import repetition
from ding_rlhf.policy import LanguagePolicy


class Drawn(NamedTuple):
    """One iteration's prompts, and where the data stood after them."""

    draws: list[Draw]
    overlong: Counter[str]
    epoch: float
    is_last: bool


class ChatCollector:
    """Samples `answers_per_question` answers to the env's next `n_prompts`. `sampling` are `SamplingParams`' fields."""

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
        if n_prompts < 1 or answers_per_question < 1:
            raise InputError("n_prompts and answers_per_question must be 1 or more.")
        self.policy, self.env, self.n_prompts, self.answers = policy, env, n_prompts, answers_per_question
        policy.training_env = env
        policy.sampling = SamplingParams(**sampling)
        self.params = dataclasses.replace(policy.sampling, for_training=True)
        room_for_prompt(policy.sampler.context, self.params.max_new_tokens)

    def attach(self, task: Task) -> None:
        task.on("restore", lambda ctx: self.env.open())
        task.on("exit", lambda ctx: self.env.close())
        task.on("made_of", lambda parts: parts.update({"the training data": self.env.prompts, "the env": self.env}))
        task.on("start", self._stop_if_exhausted)
        task.on("report", stop_together)
        task.on("report", self._add_server_metrics)

    def _add_server_metrics(self, ctx: OnlineRLContext) -> None:
        if ctx.metrics and hasattr(sampler := self.policy.sampler, "metrics"):
            ctx.metrics |= sampler.metrics()

    def _stop_if_exhausted(self, ctx: OnlineRLContext) -> None:
        ctx.is_last = ctx.is_last or self.env.exhausted

    def __call__(self, ctx: OnlineRLContext) -> None:
        sampler, drawn = self.policy.sampler, self.draw()
        batch = self.play(sampler, drawn.draws, self.policy.engine.steps)
        batch.sampled_apart = getattr(sampler, "remote", False)
        self.deliver(ctx, drawn, batch, self.env.waited)

    def draw(self) -> Drawn:
        draws, overlong = self.env.draw(self.n_prompts, self.policy.sampler, self.params)
        return Drawn(draws, overlong, self.env.epoch, self.env.exhausted)

    def play(self, sampler: Sampler, draws: Sequence[Draw], version: int) -> EpisodeBatch:
        batch = self.env.play(sampler, draws, self.answers, self.params, "train")
        batch.policy_versions.fill_(version)
        if self.params.needs_masks and len(batch) and batch.sampling_masks is None:
            raise InputError(
                f"{type(sampler).__name__} or {type(self.env).__name__} gives no sampling masks, which training "
                "with top_p, top_k, min_new_tokens or repetition_penalty needs. Leave those out."
            )
        return batch

    def deliver(self, ctx: OnlineRLContext, drawn: Drawn, batch: EpisodeBatch, env_wait: float | None) -> None:
        ctx.train_data = batch
        # An env leaves out a group whose prompt, which its reset wrote, is overlong.
        drawn.overlong["skipped"] += len(drawn.draws) - len(batch.group_ids.unique())
        ctx.env_step += len(batch)
        ctx.env_episode += len(batch)
        ctx.metrics |= {**answer_metrics(batch, drawn.overlong), "data/epoch": drawn.epoch}
        if env_wait is not None:
            ctx.metrics["time/env_wait"] = env_wait
        ctx.is_last = ctx.is_last or drawn.is_last

    def state_dict(self) -> dict[str, int]:
        return self.env.state_dict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.env.load_state_dict(state)


def answer_metrics(batch: EpisodeBatch, overlong: Counter[str]) -> dict[str, float]:
    lengths = batch.mask.sum(1).tolist()
    metrics: dict[str, float] = {"tokens/response": sum(lengths), "tokens/prompt": sum(map(len, batch.prompt_ids))}
    if lengths:
        metrics["length/mean"], metrics["length/max"] = sum(lengths) / len(lengths), max(lengths)
        metrics["length/truncated"] = batch.finish_reasons.count("length") / len(lengths)
        metrics |= repetition(batch.response_ids, batch.mask)
    if lengths and batch.env_counts:
        metrics |= {f"env/{name}": float(counts.double().nansum()) for name, counts in batch.env_counts.items()}
        metrics |= {
            f"env/ended_by/{why}": batch.finish_reasons.count(why) for why in ("max_turns", "context", "timeout")
        }
        metrics["env/turns/mean"] = metrics["env/turns"] / len(lengths)
        metrics["tokens/env"] = int(batch.lengths.sum()) - sum(lengths)
    return metrics | {
        "data/rows": len(batch.group_ids.unique()),
        "data/cut": overlong["cut"],
        "data/skipped": overlong["skipped"],
    }
