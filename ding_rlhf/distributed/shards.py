"""Reading and writing a tensor that ZeRO-3 may have sharded. If it has, every rank must make the call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


@contextlib.contextmanager
def _gathered(tensors: Sequence[Tensor], **options: Any) -> Iterator[None]:
    import deepspeed

    with deepspeed.zero.GatheredParameters(tensors, **options):
        yield


def full_tensor(tensor: Tensor) -> Tensor:
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with _gathered([tensor]):
        return tensor.detach().clone()


@torch.no_grad()
def assign(tensor: Tensor, value: Tensor) -> None:
    with _gathered([tensor], modifier_rank=0) if hasattr(tensor, "ds_id") else contextlib.nullcontext():
        tensor.copy_(value)
