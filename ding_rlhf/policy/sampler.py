from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ding_rlhf.distributed import ranks, shards
from ding_rlhf.distributed.hardware import cast_parameters
from ding_rlhf.errors import InputError
from ding_rlhf.generation.local.sampler import LocalSampler
from ding_rlhf.generation.protocol import Completion, DetachedSampler, MultiTurnSession, Request, SamplingParams
from ding_rlhf.generation.sync.snapshot import SnapshotSampler
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.probe import failure_reason
from ding_rlhf.model.vac import LanguageVAC

log = logging.getLogger(__name__)


class PolicySampler:
    """Samples from the actor as it is now. Each rank takes a share of the requests, and all get every answer.

    Make it before the model is cast or sharded, so that its start-up check sees the weights as they were loaded.
    Without `check_now`, that check waits for the first request.
    """

    def __init__(self, model: LanguageVAC, check_now: bool = True) -> None:
        self._actor = model.actor
        # Decoding through shards would gather every layer for every token, and keep the ranks in lockstep.
        self._copy = model.actor.frozen_view() if model.sharding.zero_stage == 3 else None
        self.chat, self.context = model.chat, model.context
        if check_now:
            _ = self._local
        if not model.packed and model.compute_dtype != torch.float32:
            self._check_precision(model)
        self._free()

    @functools.cached_property
    def _local(self) -> LocalSampler:
        local = LocalSampler(self._copy or self._actor)
        local.chat, local.context = self.chat, self.context
        return local

    def _check_precision(self, model: LanguageVAC) -> None:
        """Some architectures mix fp32 buffers into their activations, and fail once their weights are cast."""

        def run() -> None:
            for network in model.networks:
                twin = network.frozen_view()
                cast_parameters(twin, model.compute_dtype)
                twin([Pair([0, 0], [0])])
                if isinstance(twin, CausalLM):
                    self._local.on(twin).complete([Request([0, 0]), Request([0])], SamplingParams(max_new_tokens=3))

        if why_not := failure_reason(run):
            if model.precision != "auto":
                raise InputError(f"This model cannot run in {model.precision}: {why_not}. Set precision to fp32.")
            log.warning("The model runs in fp32, because in bf16 %s.", why_not)
            model.compute_dtype = torch.float32

    def complete(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        costs = [len(request.prompt_ids) + request.n * params.max_new_tokens for request in requests]
        with self._whole_weights():
            return ranks.divide(requests, costs, lambda mine: self._local.complete(mine, params), "sampling")

    @contextmanager
    def multi_turn(self, params: SamplingParams) -> Iterator[MultiTurnSession]:
        with self._whole_weights(), self._local.multi_turn(params) as dialogues:
            yield dialogues

    def detached(self) -> DetachedSampler:
        sampler = self._local.on((self._copy or self._actor).frozen_view(), graphs=False)
        sampler.chat = self.chat.copy()
        return SnapshotSampler(self._actor, sampler)

    @contextmanager
    def _whole_weights(self) -> Iterator[None]:
        try:
            if self._copy is not None:
                for copied, sharded in zip(self._copy.parameters(), self._actor.parameters(), strict=True):
                    copied.data = shards.full_tensor(sharded)
            yield
        finally:
            self._free()

    def _free(self) -> None:
        for parameter in self._copy.parameters() if self._copy is not None else ():
            parameter.data = parameter.new_empty(0)
