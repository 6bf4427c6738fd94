"""Fewer answers at a time in place of death by out-of-memory."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from ding_rlhf.errors import ResourceError

log = logging.getLogger(__name__)


class RowLimit:
    """The most answers that are decoded together. That bounds the cache, the logits and the prompts run at once."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def surviving(self, attempt: Callable[[int], None], answers: int) -> None:
        """`attempt` is given the limit, and must go on from where it failed. It has so many `answers` in hand."""
        before = self.rows
        while True:
            try:
                attempt(self.rows)
                return
            except torch.OutOfMemoryError as error:
                if self.rows == 1:
                    self.rows = before  # the fault is this call's, so the next need not be slow
                    raise ResourceError(
                        "Sampling one answer at a time ran out of memory. Lower max_new_tokens, shorten the prompts, "
                        "or sample on servers."
                    ) from error
            # Only out here has the traceback let go of the failed attempt's tensors.
            self.rows = max(min(self.rows, answers) // 2, 1)
            log.warning("Sampling ran out of memory, so the answers decoded together are now limited to %d.", self.rows)
