"""One large CPU buffer that is used again: fresh pages cost several times as much to fill as used ones."""

from __future__ import annotations

from torch import Tensor

_kept: list[Tensor] = []


def take(rows: int, columns: int, like: Tensor) -> Tensor:
    """[rows, columns] of any content, which is the caller's own until `give_back`."""
    if like.is_cpu:
        try:
            storage = _kept.pop().untyped_storage()  # not after a look at the list: another thread may take it
        except IndexError:
            storage = None
        if storage is not None and storage.nbytes() >= rows * columns * like.element_size():
            return like.new_empty(0).set_(storage, 0, (rows, columns))  # type: ignore[call-overload]
    return like.new_empty(rows, columns)


def give_back(buffer: Tensor) -> None:
    if buffer.is_cpu:
        _kept[:] = [buffer]
