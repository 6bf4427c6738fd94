"""The hidden state before each answer token: from one packed row, or from its plain twin, padded rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ding_rlhf.data.batch import length_mask, pad
from ding_rlhf.model.kernels.attention import Attend, PackedAttention, Scoring, attending
from ding_rlhf.model.kernels.flash import VarlenAttention
from ding_rlhf.model.kernels.layers import lean_layers
from ding_rlhf.model.kernels.packing import PackedRow, pack
from ding_rlhf.model.pairs import Pair

# Each answer attends to a copy of its prompt's keys. Past this many for a token, backward makes them again.
_MOST_KEY_COPIES = 8


class Kernels(NamedTuple):
    """Which tuned parts a packed row runs on. The probe turns on those that prove right."""

    lean_layers: bool = False
    flash: bool = False

    def attention(self, row: PackedRow, body: Any) -> Attend:
        kind = VarlenAttention if self.flash and body.dtype == torch.bfloat16 else PackedAttention
        attend: Attend = kind(row, body.device)
        if torch.is_grad_enabled() and sum(block.key_count for block in row.blocks) > _MOST_KEY_COPIES * len(row.ids):
            return functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        return attend

    def layers(self, body: Any) -> AbstractContextManager[None]:
        return lean_layers(body) if self.lean_layers else nullcontext()


def run_row(body: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[tokens] to [tokens, width]."""
    with attending(body, attend):
        return body(input_ids=ids[None], position_ids=positions[None], use_cache=False)[0].squeeze(0)


class AttentionCall(NamedTuple):
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    scoring: Scoring


@torch.no_grad()
def attention_calls(body: Any) -> list[AttentionCall]:
    """What each layer asks of its attention, learnt by running one token."""
    calls: list[AttentionCall] = []

    def note(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        calls.append(AttentionCall(query.shape[1], key.shape[1], key.shape[2], value.shape[2], scoring))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    token = torch.zeros(1, dtype=torch.int64, device=body.device)
    run_row(body, token, token, note)
    return calls


def packed_states(body: Any, pairs: Sequence[Pair], checkpointing: bool, kernels: Kernels) -> Tensor:
    """[answer tokens, width]."""
    row = pack(pairs)
    ids, positions, outputs = (torch.tensor(part, device=body.device) for part in (row.ids, row.positions, row.outputs))
    attend = kernels.attention(row, body)

    @contextmanager
    def setting(layer: Any) -> Iterator[None]:
        with attending(body, attend), kernels.layers(layer):
            yield

    with gradient_checkpointing(body, checkpointing, setting), kernels.layers(body):
        return run_row(body, ids, positions, attend).index_select(0, outputs)


def padded_inputs(pairs: Sequence[Pair], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """A stock model's arguments, and which of the [rows, tokens] outputs predict an answer token.

    Padding is on the right, where no causal model can see it and it shifts no position.
    """
    rows = [[*pair.prompt, *pair.answer[:-1]] for pair in pairs]
    ids = pad(rows, torch.int64).to(device)
    real = length_mask(torch.tensor([len(row) for row in rows], device=device), ids.shape[1])
    early = length_mask(torch.tensor([len(pair.prompt) - 1 for pair in pairs], device=device), ids.shape[1])
    return {"input_ids": ids, "attention_mask": real.long(), "use_cache": False}, real & ~early


def padded_states(body: Any, pairs: Sequence[Pair], checkpointing: bool = False) -> Tensor:
    """[answer tokens, width]."""
    inputs, predicts = padded_inputs(pairs, body.device)
    with gradient_checkpointing(body, checkpointing):
        return body(**inputs)[0][predicts]


def checkpointable_layers(model: Any) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def gradient_checkpointing(
    model: Any, enabled: bool, setting: Callable[[Any], AbstractContextManager[Any]] = nullcontext
) -> Iterator[None]:
    """Gradient checkpointing by layer. The stock kind needs training mode, which would turn dropout on."""

    def checkpointed(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            with setting(layer):  # the second run comes during backward, outside our caller's `with`
                return forward(*inputs, **kwargs)

        # The check compares shapes, and ZeRO-3 has emptied the weights by the time it looks.
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, determinism_check="none")

    layers = checkpointable_layers(model) if enabled and torch.is_grad_enabled() else []
    for layer in layers:
        vars(layer)["forward"] = functools.partial(checkpointed, layer, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
