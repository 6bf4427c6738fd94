"""The actor as it is now, sampled on inference servers."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.distributed import ranks, shards
from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import Completion, MultiTurnSession, Request, Sampler, SamplingParams
from ding_rlhf.generation.servers import ServerPool
from ding_rlhf.generation.servers.sampler import PoolSampler
from ding_rlhf.generation.servers.server import Wanted
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.generation.servers.weights import Signature, Weights
from ding_rlhf.generation.sync.gguf_writer import check_convertible
from ding_rlhf.generation.sync.weight_folder import WeightFolder
from ding_rlhf.model import work
from ding_rlhf.model.lora import merged_weights
from ding_rlhf.model.vac import LanguageVAC

_SAMPLED = 256  # numbers of each matrix, by which the size of an update is judged


def check_can_push(pool: ServerPool, config: Any) -> None:
    if not pool.dialect.reads_ids:
        raise InputError(
            f"{pool.dialect.name} takes no weights and gives no token ids, so it serves only for evaluation and "
            "benchmarks, and without sampler.weights. Train on vllm, sglang or llama_cpp."
        )
    if pool.dialect.loads_gguf:
        check_convertible(config)


@dataclass
class _Snapshot:
    version: int
    signature: Signature
    tensors: dict[str, Tensor]  # on rank 0's host, until they are written
    wanted: Wanted | None = None  # once they are


class PushingSampler:
    """Pushes the weights when they have moved. Rank 0 does that, and samples single turns; every rank gets the answers.

    `local` samples the actor in this process, which only the check of the servers does. `version` counts the updates.
    `trained` gives the settings of answers that are trained on, which must have log-probs.
    """

    remote = True

    def __init__(
        self,
        model: LanguageVAC,
        local: Sampler,
        pool: ServerPool,
        folder: str | os.PathLike[str],
        version: Callable[[], int] = lambda: 0,
        trained: Callable[[], SamplingParams | None] = lambda: None,
    ) -> None:
        actor = self._actor = model.actor
        check_can_push(pool, actor.hf.config)
        self.local, self.pool, self._version, self._trained = local, pool, version, trained
        self.chat, self.context = model.chat, model.context - pool.dialect.context_margin
        self._dtype = model.compute_dtype
        self._vocabulary = Vocabulary(actor.name, model.chat.copy(), actor.embedded, actor.vocab_size, actor.stop_ids)
        self._probes = [Request(probe) for probe in self._vocabulary.probes]
        self._first = self._signature()  # what a restarted server is likely to hold
        self._newest: _Snapshot | None = None
        self._pushed: Signature = self._first
        if ranks.is_main():
            self._folder = WeightFolder(folder, actor.hf, self._dtype, self._vocabulary, pool.dialect.loads_gguf)

    def complete(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        def sample() -> list[list[Completion]]:
            if not ranks.is_main():
                return []
            with self.on_newest(self.chat, self._is_trained(params)) as (sampler, _):
                return sampler.complete(requests, params)

        self.capture(self._version())
        return ranks.gather_within_deadline(sample, "sampling")[0]

    @contextmanager
    def multi_turn(self, params: SamplingParams) -> Iterator[MultiTurnSession]:
        """Each rank talks to the servers, and rank 0 keeps their weights right meanwhile."""
        self.capture(self._version())
        with ExitStack() as stack:
            if ranks.is_main():
                sampler, _ = stack.enter_context(self.on_newest(self.chat, self._is_trained(params)))
            weights = ranks.on_main(lambda: sampler.wanted.weights)
            if not ranks.is_main():
                wanted = Wanted(self._vocabulary, weights)
                sampler = PoolSampler(self.pool, wanted, self.chat, self.context, self._is_trained(params))
            yield stack.enter_context(sampler.multi_turn(params))

    def detached(self) -> _Detached:
        return _Detached(self)

    def metrics(self) -> dict[str, float]:
        return self.pool.metrics()

    def capture(self, version: int) -> None:
        """Every rank calls it. The signature also shows weights that moved without a step, as at a resume."""
        began, signature = time.perf_counter(), self._signature()
        if self._newest is None or (self._newest.version, self._newest.signature) != (version, signature):
            weights = merged_weights(self._actor.hf, shards.full_tensor)
            tensors = {name: w.to("cpu", self._dtype, copy=True) for name, w in weights if ranks.is_main()}
            self._newest = _Snapshot(version, signature, tensors)
        self.pool.counts["push_seconds"] += time.perf_counter() - began

    @contextmanager
    def on_newest(
        self, chat: ChatFormat, needs_log_probs: bool, interrupted: threading.Event | None = None
    ) -> Iterator[tuple[PoolSampler, int]]:
        """For rank 0. The newest capture is chosen under the lock, so the servers never go back to an older one."""
        with self.pool.lock:
            snapshot, began = self._newest, time.perf_counter()
            assert snapshot is not None
            snapshot.wanted = snapshot.wanted or Wanted(self._vocabulary, self._written(snapshot), may_load=True)
            sampler = PoolSampler(self.pool, snapshot.wanted, chat, self.context, needs_log_probs, interrupted)
            sampler.connect()
            self.pool.counts["push_seconds"] += time.perf_counter() - began
            yield sampler, snapshot.version

    def _written(self, snapshot: _Snapshot) -> Weights:
        matrices = [weight.flatten() for weight in snapshot.tensors.values() if weight.ndim > 1]
        sample = torch.cat([values[:: len(values) // _SAMPLED | 1] for values in matrices]).bfloat16()
        path = self._folder.write(snapshot.tensors, snapshot.version)
        earlier, self._pushed, snapshot.tensors = (self._first, self._pushed), snapshot.signature, {}
        return Weights(path, snapshot.signature, earlier, tuple(sample.view(torch.int16).tolist()))

    def _signature(self) -> Signature:
        with work.separate_ledger():
            groups = self.local.complete(self._probes, SamplingParams(1, temperature=0))
        return tuple(group[0].log_probs[0] for group in groups)

    def _is_trained(self, params: SamplingParams) -> bool:
        """Where an answer ends has no bearing on its log-probs."""
        if (trained := self._trained()) is None or params.for_training:
            return params.for_training
        ends = {name: getattr(trained, name) for name in ("max_new_tokens", "stop_ids", "stop_strings")}
        return dataclasses.replace(params, **ends) == trained


class _Detached:
    shared = True

    def __init__(self, sampler: PushingSampler) -> None:
        self._sampler, self._chat, self._interrupted = sampler, sampler.chat.copy(), threading.Event()

    def capture(self, version: int) -> None:
        self._sampler.capture(version)

    @contextmanager
    def latest(self) -> Iterator[tuple[PoolSampler, int]]:
        with self._sampler.on_newest(self._chat, True, self._interrupted) as found:
            yield found

    def interrupt(self) -> None:
        self._interrupted.set()
