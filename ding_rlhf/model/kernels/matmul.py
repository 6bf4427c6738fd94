"""Matrix products by the kernel that is fastest on this hardware. The plain twin of each is `left @ right`."""

from __future__ import annotations

import torch
from torch import Tensor

from ding_rlhf.distributed.hardware import product_kernel

SMALLEST = 2**16  # numbers in the right factor, below which choosing a kernel costs more than it saves
_FEW_ROWS = 96
_STRIP = 32
_TURNED_ROWS = range(11, 49)
_STRIP_ROWS = {"strips": range(_FEW_ROWS + 1), "turned": range(_TURNED_ROWS.start)}


def is_turned(rows: Tensor, weight: Tensor) -> bool:
    """Whether `weight @ rows.T` is the faster way. With the weight on the left, MKL reads it in place."""
    return (
        len(rows) in _TURNED_ROWS and weight.numel() >= SMALLEST and product_kernel(rows.device, rows.dtype) == "turned"
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """[rows, inner] @ [inner, columns], plus a bias that broadcasts to that. It carries no gradient."""
    kernel = product_kernel(left.device, left.dtype) if right.numel() >= SMALLEST else "stock"
    if kernel == "onednn":
        result = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    elif kernel == "widened" and (len(left) > _FEW_ROWS or right.stride(0) != 1):
        result = left.float() @ right.float()
    elif len(left) in _STRIP_ROWS.get(kernel, ()) and right.stride(0) == 1:
        result = _by_strips(left, right.T)
    elif is_turned(left, right) and right.stride(0) == 1:
        result = (right.T @ left.T.contiguous()).T.contiguous()
    else:
        return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
    if bias is not None:
        result += bias
    return result.to(left.dtype) if out is None else out.copy_(result)


def _by_strips(left: Tensor, weight: Tensor) -> Tensor:
    """Given few rows, MKL spends most of its time copying the weight. A strip of it is small enough to stay cached."""
    strips, rest = divmod(len(weight), _STRIP)
    whole = weight[: strips * _STRIP] if rest else weight
    parts = torch.bmm(left.expand(strips, -1, -1), whole.unflatten(0, (strips, _STRIP)).mT).transpose(0, 1)
    if not rest:
        return parts.flatten(1)
    result = left.new_empty(len(left), len(weight))
    result[:, :-rest].unflatten(1, (strips, _STRIP)).copy_(parts)
    result[:, -rest:] = left @ weight[-rest:].T
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may be of a wider type."""
    if total.dtype == left.dtype and product_kernel(left.device, left.dtype) not in ("onednn", "widened"):
        total.addmm_(left, right)
        return
    # In slabs, so that an output layer's part is never made whole beside its total.
    rows = max((2**22 if total.is_cpu else 2**26) // total.shape[1], 1)
    for slab, part in zip(total.split(rows), left.split(rows), strict=True):
        slab += product(part, right)
