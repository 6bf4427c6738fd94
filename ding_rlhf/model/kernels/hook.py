"""Puts our own attention into a stock model for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

_NAME = "ding_rlhf"  # no mask function has this name, so transformers builds no mask


class Scoring(NamedTuple):
    """How one layer scores a query against a key."""

    scale: float
    window: int | None
    softcap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores


# Queries [tokens, heads, width] and keys and values [tokens, key heads, width] give [tokens, heads, value width].
Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
_active: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has a mask, bias or sinks of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window") or None, options.get("softcap"))
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return _active.get()(query, key, value, scoring)[None], None


AttentionInterface.register(_NAME, _attention)


@contextmanager
def attending(model: Any, attend: Attend) -> Iterator[None]:
    """Inside, `model` takes one row of tokens, and `attend` decides which of them see each other."""
    config = model.config.get_text_config()
    stock, token = config._attn_implementation, _active.set(attend)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = stock
        _active.reset(token)
