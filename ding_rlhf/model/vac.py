from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.distributed import Sharding
from ding_rlhf.distributed.hardware import Precision, compute_dtype, default_device, tuning
from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.model.causal import CausalLM, ComputePath, Network
from ding_rlhf.model.kernels.head import TokenLoss
from ding_rlhf.model.loading import ModelSource, loading_dtype
from ding_rlhf.model.lora import LoRA, lora_for
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.sampling_masks import SamplingMasks
from ding_rlhf.model.scalar import ScalarHead, ScalarModel

Mode = Literal["compute_actor", "compute_critic", "compute_actor_critic"]


class VACOutput(NamedTuple):  # a tuple, because ZeRO-3 must find the tensors in it
    """Each tensor is [answer tokens], the answers joined in order. What the mode does not compute is None."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None
    loss: Tensor | None = None  # the sum of `token_loss`
    masked_log_probs: Tensor | None = None  # under the sampling `masks`


class LanguageVAC(nn.Module):
    """An actor-critic over any Hugging Face causal language model.

    `actor` is a hub id, a folder or a loaded model. `critic` is "shared" for a value head on the actor, None for no
    critic, or a second model: a causal LM, or a reward model whose head starts the value head. With `lora`,
    or an adapter's folder as `actor`, only adapters and the value head are trained.
    """

    modes = ("compute_actor", "compute_critic", "compute_actor_critic")

    def __init__(
        self,
        actor: Any,
        critic: Any = "shared",
        *,
        tokenizer: Any = None,
        precision: Precision = "auto",
        device: str | torch.device | None = None,
        gradient_checkpointing: bool = False,
        token_budget: int | None = None,
        path: ComputePath = "auto",
        lora: LoRA | None = None,
        sharding: Sharding | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        super().__init__()
        self.device = default_device() if device is None else torch.device(device)
        self.compute_dtype = compute_dtype(precision, self.device)  # a policy casts to it, and keeps fp32 masters
        self.token_budget = token_budget or tuning(self.device).token_budget
        self.has_set_budget = token_budget is not None  # else a learner on a GPU sizes it from free memory
        self.sharding = sharding or Sharding()
        self.precision, self.trust_remote_code = precision, trust_remote_code
        self.lora = lora_for(actor, lora)
        dtype = loading_dtype(self.compute_dtype, self.sharding, frozen=bool(self.lora))
        options: dict[str, Any] = {"path": path, "checkpointing": gradient_checkpointing}
        self.actor = CausalLM.load(actor, tokenizer, dtype, self.device, trust_remote_code, self.lora, **options)
        self.chat = ChatFormat(self.actor.tokenizer, chat_template, chat_template_kwargs, system_prompt)
        self.critic: ScalarHead | ScalarModel | None = None
        if isinstance(critic, nn.Module):
            self.critic = _critic_from(critic, self.device, options)
        elif critic == "shared":
            self.critic = ScalarHead(self.actor)
        elif critic is not None:
            source = ModelSource(critic, trust_remote_code)
            check_same_vocabulary(source, self.actor.tokenizer)
            self.critic = ScalarModel.load(
                source, "critic", dtype, self.device, self.lora and self.lora.fresh(), **options
            )
        self.context = min(network.context for network in self.networks)
        self.packed = all(network.packed for network in self.networks)

    @property
    def networks(self) -> list[Network]:
        return [self.actor, *([self.critic] if isinstance(self.critic, ScalarModel) else [])]

    def forward(self, pairs: Sequence[Pair], mode: Mode = "compute_actor_critic", **options: Any) -> VACOutput:
        if mode not in self.modes:
            raise InputError(f"Unknown mode '{mode}'. {suggestion(mode, self.modes)}")
        if not pairs or not all(len(prompt) and len(answer) for prompt, answer in pairs):
            raise InputError("The model takes one or more (prompt ids, answer ids) pairs, with neither part empty.")
        return getattr(self, mode)([Pair(*pair) for pair in pairs], **options)

    def compute_actor(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        entropy: bool = True,
        token_loss: TokenLoss | None = None,
        masks: SamplingMasks | None = None,
    ) -> VACOutput:
        scored, _ = self.actor(pairs, temperature, entropy, token_loss, masks)
        return VACOutput(
            scored.log_probs, scored.entropy if entropy else None, None, scored.loss, scored.masked_log_probs
        )

    def compute_critic(self, pairs: Sequence[Pair]) -> VACOutput:
        return VACOutput(values=self._values(pairs, None))

    def compute_actor_critic(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        entropy: bool = True,
        token_loss: TokenLoss | None = None,
        masks: SamplingMasks | None = None,
    ) -> VACOutput:
        scored, states = self.actor(pairs, temperature, entropy, token_loss, masks)
        return VACOutput(
            scored.log_probs,
            scored.entropy if entropy else None,
            self._values(pairs, states),
            scored.loss,
            scored.masked_log_probs,
        )

    def _values(self, pairs: Sequence[Pair], actor_states: Tensor | None) -> Tensor:
        if self.critic is None:
            raise InputError(
                "Values were asked for, but the model has no critic. Set the critic to 'shared' or a model. In a "
                'config, a step of your own gets one by @declare(writes=["train_data.values"]).'
            )
        if isinstance(self.critic, ScalarModel):
            return self.critic(pairs)
        return self.critic(self.actor.states(pairs) if actor_states is None else actor_states)


def _critic_from(model: Any, device: torch.device, options: dict[str, Any]) -> ScalarModel:
    critic = ScalarModel(model.base_model.to(device), "critic", **options)
    if isinstance(head := getattr(model, "score", None), nn.Linear):
        critic.start_head(head.weight, head.bias)
    return critic


def check_same_vocabulary(critic: ModelSource, actor_tokenizer: Any) -> None:
    """The critic reads the actor's ids, so each must mean the same to it. It may have more, such as a pad token."""
    theirs = critic.tokenizer().get_vocab()
    for token, number in actor_tokenizer.get_vocab().items():
        if theirs.get(token) != number:
            raise InputError(
                f"The critic '{critic.name}' has another vocabulary than the actor: it differs at {token!r}. "
                "Use a model of the actor's family, or 'shared'."
            )
