"""The in-process sampler on a copy of the actor's weights, for a thread that samples while the learner trains."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ding_rlhf.distributed import shards
from ding_rlhf.generation.local.sampler import LocalSampler
from ding_rlhf.model.causal import CausalLM


class SnapshotSampler:
    """`sampler` runs on a twin of `actor`. Frozen weights, such as those under LoRA, are not copied."""

    shared = False

    def __init__(self, actor: CausalLM, sampler: LocalSampler) -> None:
        self._actor, self._sampler = actor, sampler
        self._captured: tuple[int, list[Tensor]] = -1, []
        self._interrupted = threading.Event()
        sampler.model.hf.get_input_embeddings().register_forward_pre_hook(self._stop_if_interrupted)

    def capture(self, version: int) -> None:
        if version != self._captured[0]:
            self._captured = version, [_as_it_is_now(weight) for weight in self._actor.parameters()]

    @contextmanager
    def latest(self) -> Iterator[tuple[LocalSampler, int]]:
        (version, weights), twin = self._captured, self._sampler.model
        for parameter, weight in zip(twin.parameters(), weights, strict=True):
            parameter.data = weight
        try:
            with torch.cuda.device(twin.device) if twin.device.type == "cuda" else nullcontext():  # it is per thread
                yield self._sampler, version
        finally:
            for parameter in twin.parameters():
                parameter.data = parameter.new_empty(0)

    def interrupt(self) -> None:
        self._interrupted.set()

    def _stop_if_interrupted(self, *_: Any) -> None:
        if self._interrupted.is_set():
            raise CancelledError


def _as_it_is_now(weight: Tensor) -> Tensor:
    whole = shards.full_tensor(weight)
    is_live = weight.requires_grad and whole.data_ptr() == weight.data_ptr()
    return whole.clone() if is_live else whole
