"""A causal model with a linear head that gives a number at each token: a critic, or a reward model."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel

from ding_rlhf.errors import InputError
from ding_rlhf.model.causal import ComputePath, Network, asked_for
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.lora import LoRA, add_adapters
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.probe import is_bidirectional

ADDED_HEADS = ("reward_head", "value_head", "v_head.summary")  # MOSS-RLHF, OpenRLHF, TRL


class ScalarHead(nn.Module):
    """Starts at zero, so that an untrained critic adds no noise. Computes in fp32, since values are subtracted.

    It standardises its input by fixed figures. A few hidden features are hundreds of times the rest, and without that
    Adam's steps along them would drown what the others say.
    """

    centre: Tensor
    spread: Tensor

    @torch.no_grad()
    def __init__(self, network: Network) -> None:
        super().__init__()
        rng, vocab = random.Random(0), network.hf.config.get_text_config().vocab_size
        rows = [[rng.randrange(vocab) for _ in range(min(18, network.context))] for _ in range(8)]
        states = network.states([Pair(row[:2], row[2:]) for row in rows]).float()
        self.register_buffer("centre", states.mean(0))
        self.register_buffer("spread", states.square().mean(0).sqrt().clamp(min=1e-3))
        self.weight = nn.Parameter(states.new_zeros(1, states.shape[1]))
        self.bias = nn.Parameter(states.new_zeros(1))

    @torch.no_grad()
    def start_from(self, weight: Tensor, bias: Tensor | None) -> None:
        """Become a trained linear layer, which reads its input as it is."""
        self.centre.zero_()
        self.spread.fill_(1)
        self.weight.copy_(weight)
        if bias is not None:
            self.bias.copy_(bias)

    def forward(self, states: Tensor) -> Tensor:
        return functional.linear((states.float() - self.centre) / self.spread, self.weight.float(), self.bias.float())[
            :, 0
        ]


def saved_head(source: ModelSource, names: Sequence[str]) -> str | None:
    """The first of `names` that the checkpoint has a head under."""
    saved = source.tensor_files()
    return next((name for name in names if f"{name}.weight" in saved), None)


class ScalarModel(Network):
    def __init__(self, body: Any, role: str, path: ComputePath = "auto", checkpointing: bool = False) -> None:
        super().__init__(body, role, checkpointing)
        if body.config.is_encoder_decoder or is_bidirectional(body, lambda ids: body(input_ids=ids)[0]):
            raise InputError(f"The {role} '{self.name}' must be a causal model, but its tokens see later ones.")
        self.choose_rows(asked_for(path))
        self.head = ScalarHead(self)

    @classmethod
    def load(
        cls,
        source: ModelSource,
        role: str,
        dtype: torch.dtype | None,
        device: torch.device,
        lora: LoRA | None = None,
        **options: Any,
    ) -> Self:
        """With the checkpoint's own head, if it has one with a single output."""
        model = cls(add_adapters(source.load(AutoModel, dtype, device), lora), role, **options)
        if name := saved_head(source, [*ADDED_HEADS, "score"]):
            has_bias = f"{name}.bias" in source.tensor_files()
            model.start_head(source.tensor(f"{name}.weight"), source.tensor(f"{name}.bias") if has_bias else None)
        return model

    def start_head(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.shape != self.head.weight.shape:
            raise InputError(
                f"The head of the {self.role} '{self.name}' must give one number, but has shape {list(weight.shape)}."
            )
        self.head.start_from(weight, bias)

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """[answer tokens]."""
        return self.head(self.states(pairs))
