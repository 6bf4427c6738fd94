"""Sampling in process from a snapshot of the actor's weights, on a thread that runs while the learner trains."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ding_rlhf.distributed import shards
from ding_rlhf.generation.local.sampler import LocalSampler
from ding_rlhf.model.network import CausalLM


class SnapshotSampler:
    """The in-process `DetachedSampler`. `sampler` runs on a view of `actor`, which is given each snapshot in turn."""

    shared = False

    def __init__(self, actor: CausalLM, sampler: LocalSampler) -> None:
        self._actor, self._sampler = actor, sampler
        self._snapshot: tuple[int, list[Tensor]] = -1, []  # one attribute, so the other thread reads both at once
        self._interrupted = threading.Event()
        sampler.model.hf.get_input_embeddings().register_forward_pre_hook(self._stop_if_interrupted)

    def capture(self, version: int) -> None:
        if version != self._snapshot[0]:
            self._snapshot = version, [_snapshot_of(weight) for weight in self._actor.parameters()]

    @contextmanager
    def latest(self) -> Iterator[tuple[LocalSampler, int]]:
        (version, weights), model = self._snapshot, self._sampler.model
        # The current CUDA device is per thread.
        on_device = torch.cuda.device(model.device) if model.device.type == "cuda" else nullcontext()
        with borrowed_weights(model, weights), on_device:
            yield self._sampler, version

    def interrupt(self) -> None:
        self._interrupted.set()

    def _stop_if_interrupted(self, *_: object) -> None:
        if self._interrupted.is_set():
            raise CancelledError


@contextmanager
def borrowed_weights(model: torch.nn.Module, weights: Iterable[Tensor]) -> Iterator[None]:
    """Point a model's parameters at `weights` inside the block, and release them afterwards."""
    try:
        for parameter, weight in zip(model.parameters(), weights, strict=True):
            parameter.data = weight
        yield
    finally:
        release_weights(model)


def release_weights(model: torch.nn.Module) -> None:
    """Make a model's parameters empty, so that it keeps no memory alive."""
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)


def _snapshot_of(weight: Tensor) -> Tensor:
    """Return a weight's present value. A frozen one, as under LoRA, or one gathered from shards, needs no copy."""
    full = shards.full_tensor(weight)
    will_change = weight.requires_grad and full.data_ptr() == weight.data_ptr()
    return full.clone() if will_change else full
