"""Lets a layer's backward add its weight's gradient straight into the engine's fp32 buffer, with no temporary."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

_NAME = "ding_rlhf_gradient_total"


def gradient_total(parameter: Tensor) -> Tensor | None:
    """Return the buffer to add this parameter's gradient to, or None to hand it to autograd as usual."""
    return vars(parameter).get(_NAME)


@contextmanager
def accumulate_into(totals: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Within the block, make `gradient_total` return the given buffer for each given parameter.

    The buffer is noted on the parameter, not in a context variable, since a GPU runs backward on another thread.
    """
    totals = [pair for pair in totals if not pair[0]._backward_hooks]  # a user's hook must see the gradient
    for parameter, total in totals:
        vars(parameter)[_NAME] = total
    try:
        yield
    finally:
        for parameter, _ in totals:
            del vars(parameter)[_NAME]
