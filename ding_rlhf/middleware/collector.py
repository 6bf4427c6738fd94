from __future__ import annotations

import logging
from collections import Counter
from typing import Any

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.envs.chat import ChatEnv, room_for_prompt
from ding_rlhf.errors import InputError
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.generation import SamplingParams
from ding_rlhf.middleware.control import stop_together
from ding_rlhf.policy import LanguagePolicy

log = logging.getLogger(__name__)


class ChatCollector:
    """Samples `answers_per_question` answers to the env's next `n_prompts`. `sampling` are `SamplingParams`' fields."""

    reads = ()
    writes = ("train_data",)

    def __init__(
        self, policy: LanguagePolicy, env: ChatEnv, n_prompts: int = 32, answers_per_question: int = 1, **sampling: Any
    ) -> None:
        if n_prompts < 1 or answers_per_question < 1:
            raise InputError("n_prompts and answers_per_question must be 1 or more.")
        self.policy, self.env, self.n_prompts, self.answers = policy, env, n_prompts, answers_per_question
        self.params = policy.sampling = SamplingParams(**sampling)
        room_for_prompt(policy.sampler.context, self.params.max_new_tokens)
        if not self.params.is_pure:
            log.warning(
                "Greedy decoding, top_p, top_k and repetition_penalty change what is sampled but not the log-probs "
                "that are trained, so the gradient is biased."
            )

    def attach(self, task: Task) -> None:
        task.on("restore", lambda ctx: self.env.open())
        task.on("exit", lambda ctx: self.env.close())
        task.on("start", self._stop_if_exhausted)
        task.on("report", stop_together)

    def _stop_if_exhausted(self, ctx: OnlineRLContext) -> None:
        ctx.is_last = ctx.is_last or self.env.exhausted

    def __call__(self, ctx: OnlineRLContext) -> None:
        draws, overlong = self.env.draw(self.n_prompts, self.policy.sampler, self.params)
        batch = ctx.train_data = self.env.play(self.policy.sampler, draws, self.answers, self.params, "train")
        batch.policy_versions.fill_(self.policy.engine.steps)
        ctx.env_step += len(batch)
        ctx.env_episode += len(batch)
        ctx.metrics |= {**answer_metrics(batch, overlong), "data/epoch": self.env.epoch}
        if self.env.waited is not None:
            ctx.metrics["time/env_wait"] = self.env.waited
        self._stop_if_exhausted(ctx)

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
