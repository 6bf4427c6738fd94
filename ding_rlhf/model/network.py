"""The base classes of our models: `Network` wraps one Hugging Face module, and `TrainableModel` holds networks."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.distributed import Sharding
from ding_rlhf.distributed.hardware import Precision, compute_dtype, default_device, tuning
from ding_rlhf.errors import InputError
from ding_rlhf.model.backbone import Kernels, checkpointable_layers, packed_states, padded_states
from ding_rlhf.model.loading import context_length, loading_dtype, prepare_model
from ding_rlhf.model.lora import LoRA
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.probe import choose_kernels
from ding_rlhf.model.work import Cost, count_pass

log = logging.getLogger(__name__)

ComputePath = Literal["auto", "plain"]
"""With "auto" a model takes the fast path if it passes the start-up check. "plain" forces the fallback path."""


class Network(nn.Module):
    """A Hugging Face module, run on the fast path (packed sequences) or on the fallback path (padded batches).

    Attributes:
        hf: The Hugging Face module, unchanged.
        role: What messages call it, such as "actor" or "critic".
        name: Its hub id or folder.
        context: The most tokens that it can read.
        packed: Whether it runs on the fast path.
        checkpointing: Whether backward recomputes each layer's activations.
        new_weights: The names of the parameters that were not in its files, such as a new head's.
    """

    new_weights: Sequence[str] = ()

    def __init__(self, model: Any, role: str, checkpointing: bool = False) -> None:
        super().__init__()
        self.hf = prepare_model(model)
        self.role = role
        self.name: str = model.name_or_path or type(model).__name__
        self.context: int = context_length(model.config) - _reserved_positions(model)
        self.packed = False
        self.kernels = Kernels()
        self.cost = Cost.of(model.base_model)
        self.checkpointing = checkpointing
        if checkpointing and not checkpointable_layers(model):
            raise InputError(f"The {role} '{self.name}' does not support gradient checkpointing.")

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode whatever `mode` is, since dropout would add noise to PPO's ratio and to the KL."""
        return super().train(False)

    @property
    def device(self) -> torch.device:
        return self.hf.device

    def frozen_view(self) -> Self:
        """Return a frozen copy whose parameters share memory with this network's.

        To make it independent, give its parameters new `data` before either network's weights change.
        """
        memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in self.parameters()}
        if hasattr(self, "tokenizer"):
            memo[id(self.tokenizer)] = self.tokenizer
        return copy.deepcopy(self, memo)

    def choose_path(self, path: ComputePath, obstacle: str | None = None) -> None:
        """Take the fast path, unless `path`, a known `obstacle` or the start-up check rules it out. Log the choice."""
        if path not in ("auto", "plain"):
            raise InputError(f"Unknown path '{path}'. Choose from: auto, plain.")
        if path == "plain":
            obstacle = "path is set to 'plain'"
        chosen = obstacle or choose_kernels(self.hf.base_model, self.role)
        if isinstance(chosen, str):
            log.info(
                "The %s runs on padded batches (the fallback path), because %s. Results are the same, but it is "
                "slower: padding is computed too, and a prompt once for each answer.",
                self.role,
                chosen,
            )
        else:
            self.packed = True
            self.kernels = chosen
            log.info(
                "The %s runs on packed sequences (the fast path): no padding, each prompt computed once.", self.role
            )

    def count(self, pairs: Sequence[Pair]) -> None:
        """Record the FLOPs of one pass over `pairs`, for the speed metrics."""
        count_pass(self.cost.of_pairs(pairs, torch.is_grad_enabled()), self.hf)

    def states(self, pairs: Sequence[Pair]) -> Tensor:
        """Return the last layer's hidden state at the position before each answer token: [answer tokens, width]."""
        self.count(pairs)
        if self.packed:
            return packed_states(self.hf.base_model, pairs, self.checkpointing, self.kernels)
        return padded_states(self.hf.base_model, pairs, self.checkpointing)


def _reserved_positions(model: nn.Module) -> int:
    """Return how many position embeddings no token can use: RoBERTa and its kin start counting after their pad id."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx:
            return module.padding_idx + 1
    return 0


class TrainableModel(nn.Module):
    """What a `Learner` trains: one or two networks, and the settings for how they run.

    Attributes:
        device: Where the networks are.
        compute_dtype: The dtype that the learner casts the networks to. It keeps fp32 master weights.
        load_dtype: The dtype to load the weights in, or None for that of their files.
        token_budget: The most tokens in a micro-batch. It is lowered after an out-of-memory error.
        has_set_budget: Whether the user chose `token_budget`. If not, a learner on a GPU fits it to the free memory.
        sharding: How the weights and the optimizer's state are spread over the ranks.
        lora: The adapters' settings, or None if all weights are trained.
        chat: Turns prompts and messages into token ids.
        context: The most tokens that every network can read.
    """

    chat: ChatFormat
    context: int

    def __init__(
        self,
        precision: Precision,
        device: str | torch.device | None,
        token_budget: int | None,
        lora: LoRA | None,
        sharding: Sharding | None,
        trust_remote_code: bool,
    ) -> None:
        super().__init__()
        self.device = default_device() if device is None else torch.device(device)
        self.precision = precision
        self.compute_dtype = compute_dtype(precision, self.device)
        self.token_budget = token_budget or tuning(self.device).token_budget
        self.has_set_budget = token_budget is not None
        self.sharding = sharding or Sharding()
        self.lora = lora
        self.load_dtype = loading_dtype(self.compute_dtype, self.sharding, frozen=bool(lora))
        self.trust_remote_code = trust_remote_code

    @property
    def networks(self) -> list[Network]:
        """The networks that the model runs. The first is the one that is exported."""
        return [child for child in self.children() if isinstance(child, Network)]

    @property
    def packed(self) -> bool:
        """Whether every network runs on the fast path."""
        return all(network.packed for network in self.networks)
