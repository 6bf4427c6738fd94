"""Iterations per second with and without overlap, when sampling takes as long as the rest of an iteration.

    python benchmarks/overlap.py

A random Llama trains by PPO. Its sampler is the real one, and each batch is then held back, as a server would hold it,
until it has taken the time that the learner was measured to need. Torch has one thread, so each side has a core.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from typing import Any

import torch

from ding_rlhf import middleware as mw
from ding_rlhf.bench import random_models
from ding_rlhf.envs import ChatEnv
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.model import LanguageVAC
from ding_rlhf.policy import LanguagePolicy

PROMPTS = [" ".join(f"w{2 + row * 32 + place}" for place in range(32)) for row in range(64)]
WARM_UP = 2  # iterations


class SlowEnv(ChatEnv):
    latency = 0.0

    def play(self, *arguments: Any) -> Any:
        due = time.perf_counter() + self.latency
        batch = super().play(*arguments)
        time.sleep(max(due - time.perf_counter(), 0))
        return batch


def timed(policy: LanguagePolicy, latency: float, lag: int, iterations: int) -> tuple[float, float]:
    """Mean seconds of an iteration, and of its collector. The last one is left out, since it samples nothing ahead."""
    env, ends, waits = SlowEnv([{"prompt": prompt} for prompt in PROMPTS]), [], []
    env.latency = latency
    collector = mw.ChatCollector(policy, env, n_prompts=8, answers_per_question=4, max_new_tokens=24)
    with Task().start(OnlineRLContext()) as task:
        task.use(mw.overlapped(collector, lag) if lag else collector)
        task.use(mw.reward_estimator(lambda response: response.count("7")))
        task.use(mw.kl_penalty(policy))
        task.use(mw.gae_estimator(policy))
        task.use(mw.multistep_trainer(policy, epochs=2))
        task.on("checkpoint", lambda ctx: ends.append(time.perf_counter()))
        task.on("checkpoint", lambda ctx: waits.append(ctx.timings["ChatCollector"]))
        task.run(WARM_UP + iterations + 1)
    seconds = [end - start for start, end in itertools.pairwise(ends[WARM_UP - 1 : -1])]
    return statistics.fmean(seconds), statistics.fmean(waits[WARM_UP:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=6)
    args = parser.parse_args()
    torch.set_num_threads(1)
    actor = random_models.model("small", torch.device("cpu"))
    policy = LanguagePolicy(LanguageVAC(actor, tokenizer=random_models.tokenizer("small")))
    ratios = []
    for _ in range(args.rounds):
        whole, computing = timed(policy, 0.0, 0, args.iterations)  # in each round, since the machine's speed drifts
        (plain, sampling), (ahead, _) = (timed(policy, whole - computing, lag, args.iterations) for lag in (0, 1))
        ratios.append(plain / ahead)
        print(
            f"In turn: sampling {sampling:.2f} s (computing for {computing:.2f}), learning {plain - sampling:.2f} s. "
            f"Overlapped: {ahead:.2f} s an iteration. Ratio {ratios[-1]:.2f}."
        )
    print(f"Median ratio: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
