"""Microbenchmarks. Each function makes its inputs, and returns the call to time.

Imports are late, since the suite's own process reads the names here and must not load torch.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ding_rlhf.bench import random_models
from ding_rlhf.bench.results import CALLS, Run

_INTERVALS, _INTERVAL_SECONDS = 20, 0.012
Call = Callable[[], object]


def _randn(*shape: int) -> Any:
    import torch

    from ding_rlhf.distributed.hardware import default_device

    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(default_device())


def _gae() -> Call:
    """32 answers of 512 tokens, with masked spans."""
    from ding_rlhf.rl_utils import gae

    rewards, values, chance = _randn(3, 32, 512)
    mask = chance < 1
    return lambda: gae(rewards, values, mask, 0.99, 0.95)


def _packing() -> Call:
    """16 prompts with a shared prefix and 4 answers each, cut into micro-batches and packed."""
    from ding_rlhf.model.kernels.packing import pack
    from ding_rlhf.model.micro_batches import plan_micro_batches
    from ding_rlhf.model.pairs import Pair

    rng = random.Random(0)
    prompts = [[*range(32), *rng.choices(range(500), k=rng.randrange(20, 100))] for _ in range(16)]
    pairs = [Pair(prompt, rng.choices(range(500), k=rng.randrange(8, 128))) for prompt in prompts for _ in range(4)]
    return lambda: [pack([pairs[row] for row in rows]) for rows in plan_micro_batches(pairs, 1536, packed=True)]


def _sampling() -> Call:
    """The decode loop: 4 answers of 8 tokens to each of 4 prompts, from the tiny model."""
    from ding_rlhf.distributed.hardware import default_device
    from ding_rlhf.generation import LocalSampler, Request, SamplingParams

    sampler = LocalSampler(random_models.model("tiny", default_device()), random_models.tokenizer("tiny"))
    requests = [Request(list(range(3 + key, 12 + 4 * key)), 4, key) for key in range(4)]
    return lambda: sampler.complete(requests, SamplingParams(max_new_tokens=8))


def _token_choice() -> Call:
    """A token for each of 4 answers, from a vocabulary of 32,000."""
    from ding_rlhf.generation import Request, SamplingParams
    from ding_rlhf.generation.local.token_sampler import TokenSampler
    from ding_rlhf.generation.sequence import StopConditions, sequences_for

    logits = _randn(4, 32_000)
    choose = TokenSampler(sequences_for(Request([1], 4), StopConditions(1)), SamplingParams(), logits.device)
    return lambda: choose(logits)


def _losses() -> Call:
    """PPO's and GSPO's objectives with KL and entropy terms, the value loss, and their gradients, on 8,192 tokens."""
    import torch

    from ding_rlhf.policy.losses import Tokens, sequence_clipped_loss
    from ding_rlhf.policy.objective import Objective
    from ding_rlhf.rl_utils import ppo_value_loss

    new, entropy, values, old, reference, advantages, returns = (row.clone() for row in _randn(7, 8192) / 4)
    inputs, answers = [each.requires_grad_() for each in (new, entropy, values)], torch.arange(8192).to(new.device)
    tokens = Tokens(new, entropy, old, reference, advantages, answers // 64, answers % 64 < 60)
    objectives = [Objective(entropy_weight=0.01, kl_weight=0.04), Objective(sequence_clipped_loss())]

    def call() -> object:
        loss = ppo_value_loss(values, old, returns, 0.2) + sum(each.token_losses(tokens) for each in objectives)
        return torch.autograd.grad(loss.mean(), inputs)

    return call


def _loop() -> Call:
    """100 iterations of eight empty steps, two of them generators."""
    from ding_rlhf.framework import OnlineRLContext, Task

    def around(ctx: Any) -> Any:
        yield

    task = Task().start(OnlineRLContext())
    for number in range(8):
        task.use(around if number < 2 else lambda ctx: None)
    return lambda: task.run(100)


MICROBENCHMARKS = {make.__name__[1:]: make for make in (_gae, _packing, _sampling, _token_choice, _losses, _loop)}


def time_microbenchmark(name: str) -> Run:
    """Time one microbenchmark in short intervals, which alternate with the calibration to meet the same load."""
    from ding_rlhf.bench.calibration import Calibration, typical_speed
    from ding_rlhf.distributed.hardware import default_device, synchronize

    call, device = MICROBENCHMARKS[name](), default_device()

    def measure_rate() -> float:
        began, calls = perf_counter(), 0
        while not calls or perf_counter() - began < _INTERVAL_SECONDS:
            call()
            synchronize(device)
            calls += 1
        return calls / (perf_counter() - began)

    for _ in range(2):
        measure_rate()  # to warm up
    calibration = Calibration()
    return Run(speeds={CALLS: typical_speed([(measure_rate(), calibration.lap()) for _ in range(_INTERVALS)])})
