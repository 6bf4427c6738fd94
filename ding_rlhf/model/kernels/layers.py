"""Leaner forwards for a stock model's common layers, in place for the length of a `with` block.

They keep fewer activations, and add weight gradients straight to the engine's totals. The stock layers are their twins.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from ding_rlhf.distributed.gradients import gradient_total
from ding_rlhf.model.kernels.matmul import add_product, is_turned, product


def _weight_gradient(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    if (total := gradient_total(weight)) is None:
        return product(left, right)
    add_product(total, left, right)
    return None


# Weights are kept on `ctx`, and not saved: checkpointing would hand back a copy, which has no gradient total.
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, inputs_first: bool) -> Tensor:
        ctx.weight, ctx.inputs_first = weight, inputs_first
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        return product(rows, weight if inputs_first else weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight, needs = ctx.saved_tensors, ctx.weight, ctx.needs_input_grad
        of_weight = None
        if needs[1]:
            of_weight = _weight_gradient(weight, *((rows.T, upstream) if ctx.inputs_first else (upstream.T, rows)))
        of_rows = product(upstream, weight.T if ctx.inputs_first else weight) if needs[0] else None
        return of_rows, of_weight, upstream.sum(0) if needs[2] else None, None


class _GatedOutput(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`. It keeps two of the four wide tensors, and remakes the others."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(gate, up)
        return product(functional.silu(gate).mul_(up), weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        opened = functional.silu(gate)
        of_weight = _weight_gradient(ctx.weight, upstream.T, opened * up) if ctx.needs_input_grad[2] else None
        inner = product(upstream, ctx.weight)
        of_up = opened.mul_(inner)
        return torch.ops.aten.silu_backward.grad_input(inner.mul_(up), gate, grad_input=inner), of_up, of_weight


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(rows, epsilon)
        ctx.weight = weight
        ctx.save_for_backward(rows, scale)
        return (rows * scale).to(rows.dtype).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, scale), weight = ctx.saved_tensors, ctx.weight.float()
        normed = rows * scale
        weighed = normed * upstream
        along = (weighed @ weight).unsqueeze(-1)
        of_rows = (upstream * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(scale)
        of_weight = weighed.flatten(0, -2).sum(0).to(rows.dtype) if ctx.needs_input_grad[1] else None
        return of_rows.to(rows.dtype), of_weight, None


def _inverse_rms(rows: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()


class _Lookup(torch.autograd.Function):
    """An embedding whose backward touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.weight, ctx.padding, ctx.shape = weight, padding, weight.shape
        ctx.save_for_backward(ids)
        return functional.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ids, rows, total = ctx.saved_tensors[0].flatten(), upstream.flatten(0, -2), gradient_total(ctx.weight)
        if total is None:
            padding = -1 if ctx.padding is None else ctx.padding
            return None, torch.ops.aten.embedding_dense_backward(rows, ids, ctx.shape[0], padding, False), None
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        total.index_add_(0, ids, rows.to(total.dtype))
        return None, None, None


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    rows, weight, inputs_first = inputs.reshape(-1, inputs.shape[-1]), layer.weight, type(layer) is Conv1D
    if torch.is_grad_enabled():
        outputs = _Linear.apply(rows, weight, layer.bias, inputs_first)
    else:
        outputs = product(rows, weight if inputs_first else weight.T, layer.bias)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _is_bare(layer: Any) -> bool:
    """An adapter, or a hook such as ZeRO-3's, must see its layer called."""
    is_plain = type(layer) is nn.Linear and layer.bias is None and type(layer.weight) is nn.Parameter
    return is_plain and not (layer._forward_pre_hooks or layer._forward_hooks)


def _gated_mlp(mlp: Any, inputs: Tensor) -> Tensor:
    rows, down, learns = inputs.flatten(0, -2), mlp.down_proj, torch.is_grad_enabled()
    if not learns and all(map(_is_bare, (mlp.gate_proj, mlp.up_proj, down))) and is_turned(rows, down.weight):
        columns = rows.T.contiguous()  # the wide tensors stay turned throughout
        inner = functional.silu(mlp.gate_proj.weight @ columns, inplace=True).mul_(mlp.up_proj.weight @ columns)
        return (down.weight @ inner).T.contiguous().unflatten(0, inputs.shape[:-1])
    gate, up = mlp.gate_proj(inputs), mlp.up_proj(inputs)
    if not (learns and _is_bare(down)):
        return down(mlp.act_fn(gate) * up if learns else mlp.act_fn(gate).mul_(up))
    return _GatedOutput.apply(gate.flatten(0, -2), up.flatten(0, -2), down.weight).unflatten(0, inputs.shape[:-1])


def _rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    weight = norm.weight
    if weight.dtype != inputs.dtype or weight.dtype == torch.float64:
        return type(norm).forward(norm, inputs)
    if not inputs.is_cpu:  # one kernel there, forward and backward
        return functional.rms_norm(inputs, weight.shape, weight, norm.variance_epsilon)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, weight, norm.variance_epsilon)
    return (inputs * _inverse_rms(inputs, norm.variance_epsilon)).to(inputs.dtype).mul_(weight)


def _embedding(table: Any, ids: Tensor) -> Tensor:
    return _Lookup.apply(ids, table.weight, table.padding_idx)


def _same_code(kind: Any, known: Any) -> bool:
    """Dozens of architectures hold a copy of Llama's layer under a name of their own."""
    ours, theirs = getattr(kind.forward, "__code__", None), known.forward.__code__
    parts = ("co_code", "co_names", "co_consts")
    return ours is not None and all(getattr(ours, part) == getattr(theirs, part) for part in parts)


@functools.cache
def _forward_for(kind: type) -> Callable[..., Tensor] | None:
    if _same_code(kind, LlamaRMSNorm):
        return _rms_norm
    if _same_code(kind, LlamaMLP):
        return _gated_mlp
    return {nn.Linear: _linear, Conv1D: _linear, nn.Embedding: _embedding}.get(kind)


def _applies(forward: Callable[..., Tensor], layer: Any) -> bool:
    if forward is _gated_mlp:
        return type(layer.act_fn) in (nn.SiLU, SiLUActivation)
    if forward is _embedding and (layer.max_norm or layer.sparse or layer.scale_grad_by_freq):
        return False
    return type(layer.weight) is nn.Parameter  # a quantised weight brings its own product


@contextmanager
def lean_layers(model: Any) -> Iterator[None]:
    changed = []
    for layer in () if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda") else model.modules():
        forward = _forward_for(type(layer))  # type: ignore[arg-type]
        if forward and "forward" not in vars(layer) and _applies(forward, layer):
            vars(layer)["forward"] = MethodType(forward, layer)
            changed.append(layer)
    try:
        yield
    finally:
        for layer in changed:
            del vars(layer)["forward"]
