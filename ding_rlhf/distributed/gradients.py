"""Lets a layer add its weight's gradient straight to an engine's fp32 total, with no tensor of that size between."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

_NAME = "ding_rlhf_gradient_total"


def gradient_total(parameter: Tensor) -> Tensor | None:
    """Where to add the gradient during backward. With None, it is to be returned to autograd as usual."""
    return vars(parameter).get(_NAME)


@contextmanager
def summing_into(totals: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each parameter with its total. They are marked on the parameter, since a GPU runs backward on another thread."""
    totals = [pair for pair in totals if not pair[0]._backward_hooks]  # a user's hook must see the gradient
    for parameter, total in totals:
        vars(parameter)[_NAME] = total
    try:
        yield
    finally:
        for parameter, _ in totals:
            del vars(parameter)[_NAME]
