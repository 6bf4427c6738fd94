"""Value heads: a linear layer that gives one number for each token, in a critic or in a reward model."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel

from ding_rlhf.errors import InputError
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.lora import LoRA, add_adapters
from ding_rlhf.model.network import ComputePath, Network
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.probe import is_bidirectional

# The names under which MOSS-RLHF, OpenRLHF and TRL save the head that they add to a causal LM.
ADDED_HEADS = ("reward_head", "value_head", "v_head.summary")


class ScalarHead(nn.Module):
    """A linear value head. It starts at zero, so that an untrained critic adds no noise to the advantages.

    It computes in fp32, since values are subtracted from each other. It standardises its input by fixed statistics,
    measured on random tokens: a few hidden features are hundreds of times larger than the rest, and Adam's steps along
    those would otherwise drown out the others.
    """

    centre: Tensor
    spread: Tensor

    @torch.no_grad()
    def __init__(self, network: Network) -> None:
        super().__init__()
        rng = random.Random(0)
        vocab = network.hf.config.get_text_config().vocab_size
        rows = [[rng.randrange(vocab) for _ in range(min(18, network.context))] for _ in range(8)]
        states = network.states([Pair(row[:2], row[2:]) for row in rows]).float()
        self.register_buffer("centre", states.mean(0))
        self.register_buffer("spread", states.square().mean(0).sqrt().clamp(min=1e-3))
        self.weight = nn.Parameter(states.new_zeros(1, states.shape[1]))
        self.bias = nn.Parameter(states.new_zeros(1))

    @torch.no_grad()
    def load_linear(self, weight: Tensor, bias: Tensor | None) -> None:
        """Copy the weights of a trained linear layer, and stop standardising, since that layer did not."""
        self.centre.zero_()
        self.spread.fill_(1)
        self.weight.copy_(weight)
        if bias is not None:
            self.bias.copy_(bias)

    def forward(self, states: Tensor) -> Tensor:
        """Map hidden states [tokens, width] to values [tokens]."""
        standardised = (states.float() - self.centre) / self.spread
        return functional.linear(standardised, self.weight.float(), self.bias.float())[:, 0]


def saved_head(source: ModelSource, names: Sequence[str]) -> str | None:
    """Return the first of `names` under which the model's files hold a head, or None."""
    saved = source.tensor_files()
    return next((name for name in names if f"{name}.weight" in saved), None)


class ScalarModel(Network):
    """The body of a causal model with a `ScalarHead` on top: a separate critic, or a reward model."""

    def __init__(self, body: Any, role: str, path: ComputePath = "auto", checkpointing: bool = False) -> None:
        super().__init__(body, role, checkpointing)
        if body.config.is_encoder_decoder or is_bidirectional(body, lambda ids: body(input_ids=ids)[0]):
            raise InputError(f"The {role} '{self.name}' must be a causal model, but its tokens see later ones.")
        self.choose_path(path)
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
        """Load the body from `source`, and its head too if the files hold one."""
        model = cls(add_adapters(source.load(AutoModel, dtype, device), lora), role, **options)
        if name := saved_head(source, [*ADDED_HEADS, "score"]):
            bias = source.tensor(f"{name}.bias") if f"{name}.bias" in source.tensor_files() else None
            model.load_head(source.tensor(f"{name}.weight"), bias)
        return model

    def load_head(self, weight: Tensor, bias: Tensor | None) -> None:
        """Initialise the head from a trained linear layer with one output."""
        if weight.shape != self.head.weight.shape:
            raise InputError(
                f"The head of the {self.role} '{self.name}' must give one number, but has shape {list(weight.shape)}."
            )
        self.head.load_linear(weight, bias)

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """Return the value of the state before each answer token: [answer tokens]."""
        return self.head(self.states(pairs))
