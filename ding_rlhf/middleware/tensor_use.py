"""Telling whether some code uses a tensor's values, or only its shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# The results of these do not depend on a tensor's values.
_SHAPE_ONLY = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}
# These hand on the values of their first argument alone. Whether that is a use depends on what becomes of the result.
_COPIES = {"__getitem__", "clone", "detach", "cpu", "float", "double", "to", "type_as", "expand_as"}


class TensorUse(TorchFunctionMode):
    """A context manager that notes whether its block computes anything from the values of `tensor`."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._copies = {id(tensor): tensor}  # they are kept alive, so that no other object gets their ids
        self._is_used = False

    def is_used(self, result: Any = None) -> bool:
        """Whether the values were used, or are in the block's `result` as they are."""
        return self._is_used or self._has_copy([result])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `shape`
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name in _COPIES and args:
            if id(args[0]) in self._copies:
                self._copies[id(result)] = result
        elif name not in _SHAPE_ONLY and not self._is_used:
            self._is_used = self._has_copy([*args, *(kwargs or {}).values()])
        return result

    def _has_copy(self, values: Iterable[Any]) -> bool:
        return any(
            self._has_copy(value) if isinstance(value, list | tuple) else id(value) in self._copies for value in values
        )
