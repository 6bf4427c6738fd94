"""Time the parts beside their peers, and see how a whole iteration scales. Prints a JSON line for each.

python benchmarks/parts.py [PART ...]      # gae needs `pip install torchrl`
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from workloads import JOBS, peak_bytes

from ding_rlhf import middleware as mw
from ding_rlhf.bench import random_models
from ding_rlhf.distributed.hardware import default_device
from ding_rlhf.envs import ChatEnv
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.generation import LocalSampler
from ding_rlhf.model import LanguageVAC, work
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.rl_utils import gae as our_gae


def side_by_side(rounds: int, **sides: Callable[[], Any]) -> dict[str, float]:
    """Median seconds of each, taking turns."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    ours, theirs = medians = [statistics.median(each) for each in seconds.values()]
    return {f"{name}_s": median for name, median in zip(sides, medians, strict=True)} | {"speedup": theirs / ours}


def sampler() -> dict[str, Any]:
    """With `ppo_chat`'s prompt lengths and token limit. Most answers reach the limit."""
    return sampling_beside_generate(answers=3, stop_one_in=32)


def sampler_uneven() -> dict[str, Any]:
    """Twice the answers, of which most end early and a few run long."""
    return sampling_beside_generate(answers=6, stop_one_in=8)


def sampling_beside_generate(answers: int, stop_one_in: int) -> dict[str, Any]:
    """Both sides stop at the same share of the vocabulary."""
    job, rng = JOBS["ppo_chat"], random.Random(0)
    local = LocalSampler(job.model)
    texts = [" ".join(rng.choices(["write", "a", "story", "about", "the", "city"], k=n)) for n in job.prompt_tokens]
    stops, words, stock = list(range(2, local.model.vocab_size, stop_one_in)), local.model.tokenizer, local.model.hf
    batch, tokens = words(texts, padding=True, padding_side="left", return_tensors="pt").to(stock.device), {}

    def ours() -> None:
        samples = local.generate(texts, n=answers, max_new_tokens=job.max_new_tokens, stop_ids=stops)
        tokens["our_tokens"] = sum(map(len, samples.ids))

    def theirs() -> None:
        torch.manual_seed(0)
        options = {"num_return_sequences": answers, "max_new_tokens": job.max_new_tokens, "top_k": 0}
        ids = stock.generate(**batch, **options, do_sample=True, eos_token_id=stops, pad_token_id=job.unused_id)
        tokens["their_tokens"] = int((ids[:, batch.input_ids.shape[1] :] != job.unused_id).sum())

    return side_by_side(3, ding_rlhf=ours, generate=theirs) | tokens


def gae() -> dict[str, Any]:
    from torchrl.objectives.value.functional import vec_generalized_advantage_estimate as their_gae

    rewards, values = torch.randn(2, 32, 512, generator=torch.Generator().manual_seed(0))
    mask, done = torch.ones(32, 512, dtype=torch.bool), torch.arange(512).expand(32, -1) == 511
    parts = [part[..., None] for part in (values, values.roll(-1, 1), rewards, done)]
    sides = {
        "ding_rlhf": lambda: our_gae(rewards, values, mask, 0.99, 0.95)[0],
        "torchrl": lambda: their_gae(0.99, 0.95, *parts)[0][..., 0],
    }
    torch.testing.assert_close(*(run() for run in sides.values()), atol=1e-4, rtol=1e-4)
    return side_by_side(300, **sides)


def train(prompts: int, answers: int, tokens: int, iterations: int) -> list[dict[str, float]]:
    """PPO on a Llama of four layers with random weights. The seconds, FLOPs and memory of each iteration."""
    shape, rng, rows = "small", random.Random(0), []
    actor, words = random_models.model(shape, default_device()), random_models.tokenizer(shape)
    policy = LanguagePolicy(LanguageVAC(actor, tokenizer=words), 1e-6)
    texts = [" ".join(f"w{rng.randrange(3, 500)}" for _ in range(rng.randrange(20, 60))) for _ in range(500)]

    def note(ctx: Any) -> Any:
        began, before = time.perf_counter(), sum(total.flops.total() for total in work.totals.values())
        yield
        flops = sum(total.flops.total() for total in work.totals.values()) - before
        rows.append({"seconds": time.perf_counter() - began, "flops": flops, "peak_gib": peak_bytes() / 2**30})

    with Task().start(OnlineRLContext()) as task:
        task.use(note)
        env = ChatEnv([{"prompt": text} for text in texts])
        task.use(mw.ChatCollector(policy, env, prompts, answers, max_new_tokens=tokens))
        task.use(mw.reward_estimator(lambda response: response.count("1")))
        for step in (mw.kl_penalty, mw.gae_estimator, mw.multistep_trainer):
            task.use(step(policy))
        task.run(iterations)
    return rows


def train_apart(*sizes: int) -> list[dict[str, float]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, *sizes).result()


def scaling() -> dict[str, Any]:
    """The base fills a micro-batch. Each figure is of the second iteration, against the base's."""
    base, result = train_apart(8, 3, 32, 2)[-1], {}
    for name, sizes in {"prompts": (80, 3, 32), "answers": (8, 30, 32), "length": (8, 3, 320)}.items():
        grown = train_apart(*sizes, 2)[-1]
        result[f"ten times the {name}"] = {key: round(grown[key] / base[key], 2) for key in base}
    return {"base": base} | result


def memory() -> dict[str, Any]:
    rows = train_apart(2, 2, 8, 200)
    return {f"peak_gib_after_{count}": round(rows[count - 1]["peak_gib"], 3) for count in (10, 50, 100, 200)}


def main() -> None:
    parts = {part.__name__: part for part in (scaling, memory, sampler, sampler_uneven, gae)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of: {', '.join(parts)}")
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part '{unknown.pop()}'")
    for name in filter(chosen.__contains__, parts):  # in this order: a child's peak memory starts from its parent's
        print(json.dumps({"part": name} | parts[name]()), flush=True)


if __name__ == "__main__":
    main()
