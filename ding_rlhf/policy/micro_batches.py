"""Runs a model over any number of pairs, in micro-batches that fit its memory."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.engine import Engine, ReplicatedEngine
from ding_rlhf.distributed.hardware import free_bytes
from ding_rlhf.model.backoff import Backoff
from ding_rlhf.model.pairs import Groups, MicroBatch, Pair, run_in_parts
from ding_rlhf.model.shape import Shape, budget_that_fits

log = logging.getLogger(__name__)
Loss = Callable[[list[int]], tuple[Tensor, Tensor]]


class MicroBatches:
    def __init__(self, model: Any, engine: Engine, per_token: bool) -> None:
        self._model, self._engine, self._per_token = model, engine, per_token
        self._backoff, self._is_sized = Backoff(model.packed), model.has_set_budget
        self._summed: list[Callable[[], Tensor]] = []  # what the gradient holds so far

    def _in_parts(
        self, pairs: Sequence[Pair], run: Callable[[MicroBatch], Tensor], together: Groups | None = None
    ) -> list[Tensor]:
        model = self._model
        model.token_budget = self._backoff.agreed(model.token_budget)
        return run_in_parts(pairs, model.token_budget, model.packed, run, self._per_token, together)

    @torch.no_grad()
    def infer(self, pairs: Sequence[Pair], outputs: Callable[[list[int]], Tensor]) -> list[Tensor]:
        sharding = self._model.sharding
        is_in_step = sharding.zero_stage == 3 or sharding.frozen != "whole"  # the ranks gather weights together
        return self._in_parts(pairs, functools.partial(self._backoff.infer_rows, pairs, outputs, not is_in_step))

    def accumulate(self, pairs: Sequence[Pair], loss: Loss, last: bool, together: Groups | None) -> list[Tensor]:
        self._size_budget()

        @torch.enable_grad()
        def add(part: MicroBatch) -> Tensor:
            def add_piece(rows: list[int], is_last_piece: bool) -> Tensor:
                share, outputs = loss(rows)
                self._engine.backward(share * 0 if part.filler else share, last and part.last and is_last_piece)
                return outputs.detach()

            return torch.cat(self._backoff.in_pieces(pairs, part.rows, together, add_piece))

        def run(part: MicroBatch) -> Tensor:
            self._summed.append(functools.partial(add, part))
            can_retry = isinstance(self._engine, ReplicatedEngine)
            outputs = self._backoff.surviving(self._summed[-1], self._sum_again if can_retry else None)
            if last and part.last:
                self._summed.clear()
            return outputs

        return self._in_parts(pairs, run, together)

    def _sum_again(self) -> Tensor:
        """A backward that failed has added a part of its gradient, which cannot be taken out."""
        assert isinstance(self._engine, ReplicatedEngine)
        self._engine.forget_gradients()
        return [add() for add in self._summed][-1]

    def _size_budget(self) -> None:
        """At the first step, when every other model has been loaded."""
        model, was_sized, self._is_sized = self._model, self._is_sized, True
        if was_sized or free_bytes(model.device) is None:
            return
        self._engine.allocate()
        free, checkpointing = min(ranks.gather(free_bytes(model.device) or 0)), model.networks[0].checkpointing
        size, shapes = model.compute_dtype.itemsize, [Shape.of(network.hf) for network in model.networks]
        model.token_budget = budget_that_fits(free, shapes, size, checkpointing, model.device)
        log.info("With %.1f GiB free, a micro-batch holds %d tokens.", free / 2**30, model.token_budget)
