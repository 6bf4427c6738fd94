"""Smaller micro-batches in place of death by out-of-memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ding_rlhf.distributed import ranks
from ding_rlhf.errors import ResourceError
from ding_rlhf.model.pairs import Groups, MicroBatch, Pair, micro_batch_size

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Backoff:
    """A rank that runs out of memory cuts its own micro-batches, so the others need not know until the next plan."""

    def __init__(self, packed: bool) -> None:
        self._packed = packed
        self._limit = math.inf  # tokens in a piece
        self._tried, self._is_divisible = 0, False

    def agreed(self, budget: int) -> int:
        """The budget that fits on every rank."""
        return int(min(budget, *ranks.gather(self._limit)))

    def in_pieces(
        self, pairs: Sequence[Pair], rows: list[int], together: Groups | None, run: Callable[[list[int], bool], _Result]
    ) -> list[_Result]:
        """`run` is given the rows a piece at a time, in order, and whether that is the last piece."""
        pieces, followers = [rows], {row for group in together or () for row in group[1:]}
        results = []
        while pieces:
            piece = pieces.pop()
            cuts = [place for place in range(1, len(piece)) if piece[place] not in followers]
            self._tried, self._is_divisible = micro_batch_size(pairs, piece, self._packed), bool(cuts)
            if self._tried > self._limit and cuts:
                middle = cuts[len(cuts) // 2]
                pieces += [piece[middle:], piece[:middle]]
            else:
                results.append(run(piece, not pieces))
        return results

    def infer(
        self, pairs: Sequence[Pair], outputs: Callable[[list[Pair]], Tensor], can_retry: bool, part: MicroBatch
    ) -> Tensor:
        """The outputs of one micro-batch, where `outputs` gives those of some pairs."""
        return self.infer_rows(pairs, lambda rows: outputs([pairs[row] for row in rows]), can_retry, part)

    def infer_rows(
        self, pairs: Sequence[Pair], outputs: Callable[[list[int]], Tensor], can_retry: bool, part: MicroBatch
    ) -> Tensor:
        """The same, where `outputs` takes the pairs' indices."""

        def attempt() -> Tensor:
            return torch.cat(self.in_pieces(pairs, part.rows, None, lambda rows, _: outputs(rows)))

        return self.surviving(attempt, attempt if can_retry else None)

    def surviving(self, attempt: Callable[[], _Result], again: Callable[[], _Result] | None) -> _Result:
        """Both run their model through `in_pieces`. Without `again`, nothing can be done but to say so."""
        while True:
            try:
                return attempt()
            except torch.OutOfMemoryError as error:
                if again is None or not self._is_divisible:
                    raise ResourceError(self._advice()) from error
            # Only out here has the traceback let go of the failed attempt's tensors.
            attempt, self._limit = again, max(self._tried * 3 // 4, 1)
            log.warning("%d tokens ran out of memory, so micro-batches now hold at most %d.", self._tried, self._limit)

    def _advice(self) -> str:
        if self._is_divisible:
            return (
                f"A micro-batch of {self._tried} tokens ran out of memory, and ZeRO cannot run one again. Set "
                f"model.token_budget to {self._tried // 2} or less, and resume."
            )
        return (
            f"One example of {self._tried} tokens ran out of memory by itself. Set model.gradient_checkpointing, use "
            "LoRA or a higher ZeRO stage, or shorten the texts."
        )
