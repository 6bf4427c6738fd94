"""A running count of the work that this process has done, as a clock counts time, and the rate to hold it against."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal

import torch
from torch import nn

from ding_rlhf.distributed.hardware import synchronize, tuning
from ding_rlhf.model.kernels.matmul import product
from ding_rlhf.model.pairs import Pair, shared_prefix_length

Phase = Literal["sampling", "learning", "scoring"]
_RETIME_SECONDS = 20
_rates: dict[tuple[torch.device, torch.dtype], tuple[float, float]] = {}  # the best, and when it was last timed


@dataclass
class Work:
    tokens: float = 0  # of answers; a rank has an equal share of those that are learnt from
    seconds: float = 0.0
    flops: Counter[tuple[torch.device, torch.dtype]] = field(default_factory=Counter)

    def since(self, earlier: Work) -> Work:
        return Work(self.tokens - earlier.tokens, self.seconds - earlier.seconds, self.flops - earlier.flops)

    @property
    def seconds_at_peak(self) -> float:
        """How long its FLOPs would take at the rate of a large matrix product."""
        return sum(flops / product_rate(*where) for where, flops in self.flops.items())


Ledger = dict[Phase, Work]


def _new_ledger() -> Ledger:
    return {"sampling": Work(), "learning": Work(), "scoring": Work()}


totals = _new_ledger()
_ledger: ContextVar[Ledger] = ContextVar("ledger")
_phase: ContextVar[Phase] = ContextVar("phase", default="scoring")


def ledger() -> Ledger:
    """Where this thread's work is counted."""
    return _ledger.get(totals)


@contextmanager
def separate_ledger() -> Iterator[Ledger]:
    """For a thread whose work belongs to a later iteration, which then calls `add`."""
    token = _ledger.set(_new_ledger())
    try:
        yield ledger()
    finally:
        _ledger.reset(token)


def add(done: Ledger) -> None:
    for name, total in ledger().items():
        total.tokens += done[name].tokens
        total.seconds += done[name].seconds
        total.flops += done[name].flops


@contextmanager
def phase(name: Phase) -> Iterator[Work]:
    token, began, work = _phase.set(name), perf_counter(), ledger()[name]
    try:
        yield work
    finally:
        work.seconds += perf_counter() - began
        _phase.reset(token)


def count_pass(flops: int, model: Any) -> None:
    """Of a stock model's forward, with its backward. A sampler counts for itself, since a plain one repeats work."""
    if _phase.get() != "sampling":
        count(ledger()[_phase.get()], flops, model)


def count(work: Work, flops: int, model: Any) -> None:
    work.flops[model.device, model.dtype] += flops


@dataclass(frozen=True)
class Cost:
    """The FLOPs that a model cannot do without: its matrix products, with no padding and each prompt once."""

    weights: int  # that a token meets in the body
    trained: int  # those of them that need a gradient
    attention: int  # layers times the width of the queries

    @classmethod
    def of(cls, body: Any) -> Cost:
        config = body.config.get_text_config()
        tables = {id(layer.weight) for layer in body.modules() if isinstance(layer, nn.Embedding)}
        chosen = getattr(config, "num_experts_per_tok", None)

        def met(weight: nn.Parameter) -> int:
            return weight.numel() // len(weight) * chosen if chosen and weight.ndim == 3 else weight.numel()

        matrices = [weight for weight in body.parameters() if weight.ndim > 1 and id(weight) not in tables]
        heads, layers = (getattr(config, name, None) or 0 for name in ("num_attention_heads", "num_hidden_layers"))
        width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        return cls(sum(map(met, matrices)), sum(met(w) for w in matrices if w.requires_grad), layers * width)

    def of_span(self, start: int, stop: int, backward: bool = False) -> int:
        """Of the tokens at these positions, each of which attends to all before it."""
        linear, seen = 2 * self.weights * (stop - start), (stop * (stop + 1) - start * (start + 1)) // 2
        attention = 4 * self.attention * seen
        return 2 * linear + 2 * self.trained * (stop - start) + 3 * attention if backward else linear + attention

    def of_prompts(self, prompts: Iterable[Sequence[int]], backward: bool = False) -> int:
        distinct = set(map(tuple, prompts))
        stem = shared_prefix_length(distinct)
        return self.of_span(0, stem, backward) + sum(self.of_span(stem, len(each), backward) for each in distinct)

    def of_pairs(self, pairs: Sequence[Pair], backward: bool = False) -> int:
        answers = sum(self.of_span(len(p), len(p) + len(a) - 1, backward) for p, a in pairs)
        return self.of_prompts((pair.prompt for pair in pairs), backward) + answers


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the best large product so far. It is timed again now and then, since a shared machine has slow spells."""
    best, when = _rates.get((device, dtype), (0.0, -math.inf))
    if perf_counter() - when > _RETIME_SECONDS:
        best = max(best, _time_products(device, dtype))
        _rates[device, dtype] = best, perf_counter()
    return best


def _time_products(device: torch.device, dtype: torch.dtype) -> float:
    size, best = tuning(device).timed_product, math.inf
    left = torch.randn(size, size, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    out = torch.empty_like(left)
    for _ in range(8):
        synchronize(device)
        began = perf_counter()
        product(left, left, out=out)
        synchronize(device)
        best = min(best, perf_counter() - began)
    return 2 * size**3 / best
