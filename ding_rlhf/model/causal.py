from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ding_rlhf.errors import InputError
from ding_rlhf.model.backbone import (
    Kernels,
    checkpointable_layers,
    gradient_checkpointing,
    packed_states,
    padded_inputs,
    padded_states,
)
from ding_rlhf.model.kernels.head import OutputHead, TokenLoss, TokenScores, score_logits
from ding_rlhf.model.loading import ModelSource, context_length, prepare_model, stop_ids_of
from ding_rlhf.model.lora import LoRA, add_adapters, lora_for
from ding_rlhf.model.pairs import Pair, answer_tokens
from ding_rlhf.model.probe import choose_kernels, is_bidirectional, why_not_chunked
from ding_rlhf.model.sampling_masks import SamplingMasks
from ding_rlhf.model.work import Cost, count_pass

log = logging.getLogger(__name__)
ComputePath = Literal["auto", "plain"]


class Network(nn.Module):
    """A stock model, `hf`, with the choice between packed and padded rows. It never leaves evaluation mode."""

    def __init__(self, model: Any, role: str, checkpointing: bool = False) -> None:
        super().__init__()
        self.hf = prepare_model(model)
        self.role = role
        self.name = model.name_or_path or type(model).__name__
        self.context = context_length(model.config) - _reserved_positions(model)
        self.packed, self.kernels = False, Kernels()
        self.cost = Cost.of(model.base_model)
        self.checkpointing = checkpointing
        if checkpointing and not checkpointable_layers(model):
            raise InputError(f"The {role} '{self.name}' does not support gradient checkpointing.")

    def train(self, mode: bool = True) -> Any:
        return super().train(False)  # dropout would make the ratio and the KL noisy

    @property
    def device(self) -> torch.device:
        return self.hf.device

    def twin(self) -> Self:
        """A second model on the same memory, frozen. Give its parameters new `data` before either model changes."""
        memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in self.parameters()}
        if hasattr(self, "tokenizer"):
            memo[id(self.tokenizer)] = self.tokenizer
        return copy.deepcopy(self, memo)

    def choose_rows(self, why_not: str | None) -> None:
        """Pack rows, unless there is a reason `why_not` or the probe finds one."""
        chosen = why_not or choose_kernels(self.hf.base_model, self.role)
        if isinstance(chosen, str):
            log.info(
                "The %s runs on padded batches (the fallback path), because %s. Results are the same, but it is "
                "slower: padding is computed too, and a prompt once for each answer.",
                self.role,
                chosen,
            )
        else:
            self.packed, self.kernels = True, chosen
            log.info(
                "The %s runs on packed sequences (the fast path): no padding, each prompt computed once.", self.role
            )

    def count(self, pairs: Sequence[Pair]) -> None:
        count_pass(self.cost.of_pairs(pairs, torch.is_grad_enabled()), self.hf)

    def states(self, pairs: Sequence[Pair]) -> Tensor:
        """[answer tokens, width]: the last hidden state before each answer token."""
        self.count(pairs)
        if self.packed:
            return packed_states(self.hf.base_model, pairs, self.checkpointing, self.kernels)
        return padded_states(self.hf.base_model, pairs, self.checkpointing)


def _reserved_positions(model: nn.Module) -> int:
    """RoBERTa and its kin count positions from past their pad id."""
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    return next((table.padding_idx + 1 for table in tables if isinstance(table, nn.Embedding) and table.padding_idx), 0)


def asked_for(path: ComputePath) -> str | None:
    if path not in ("auto", "plain"):
        raise InputError(f"Unknown path '{path}'. Choose from: auto, plain.")
    return "that was asked for" if path == "plain" else None


class CausalLM(Network):
    """Log-probs of answer tokens."""

    def __init__(
        self, model: Any, tokenizer: Any, path: ComputePath = "auto", checkpointing: bool = False, role: str = "actor"
    ) -> None:
        super().__init__(model, role, checkpointing)
        self.tokenizer = tokenizer
        self.embedded = model.config.get_text_config().vocab_size  # ids that the model can read
        self.vocab_size = min(self.embedded, max(tokenizer.get_vocab().values()) + 1)  # ids that it may write
        output = getattr(model.get_output_embeddings(), "weight", torch.empty(0, 0))
        self.head_flops = 2 * self.vocab_size * output.shape[1]  # for a token
        self._head_passes = 2 + output.requires_grad  # in training
        if is_bidirectional(model, lambda ids: model(input_ids=ids, use_cache=False).logits):
            raise InputError(f"'{self.name}' is not a causal language model: its tokens see later ones.")
        why_not = asked_for(path) or why_not_chunked(model, self.vocab_size)
        self.chunked = why_not is None
        self.choose_rows(why_not)

    @classmethod
    def load(
        cls,
        model: Any,
        tokenizer: Any,
        dtype: torch.dtype | None,
        device: torch.device,
        trust_remote_code: bool = False,
        lora: LoRA | None = None,
        **options: Any,
    ) -> CausalLM:
        """`model` is a hub id, a folder, or a loaded model, which is then used in place."""
        if isinstance(model, nn.Module):
            if tokenizer is None:
                raise InputError("A model that is already loaded needs its tokenizer too: pass tokenizer=...")
            return cls(model.to(device), tokenizer, **options)
        source = ModelSource(model, trust_remote_code)
        tokenizer = source.tokenizer() if tokenizer is None else tokenizer
        stock = add_adapters(source.load(AutoModelForCausalLM, dtype, device), lora_for(model, lora))
        return cls(stock, tokenizer, **options)

    @property
    def stop_ids(self) -> list[int]:
        return stop_ids_of(getattr(self.hf, "generation_config", None), self.tokenizer)

    @property
    def head(self) -> OutputHead:
        return OutputHead.of(self.hf, self.vocab_size)

    def states(self, pairs: Sequence[Pair]) -> Tensor:
        return super().states(pairs) if self.chunked else self.stock_outputs(pairs)[1]

    def stock_outputs(self, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
        """The stock forward's logits and hidden states, before each answer token."""
        self.count(pairs)
        inputs, predicts = padded_inputs(pairs, self.device)
        with gradient_checkpointing(self.hf, self.checkpointing):
            output = self.hf(**inputs, output_hidden_states=True)
        return output.logits[predicts][:, : self.vocab_size], output.hidden_states[-1][predicts]

    def forward(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        entropy: bool = False,
        token_loss: TokenLoss | None = None,
        masks: SamplingMasks | None = None,
    ) -> tuple[TokenScores, Tensor]:
        """The answer tokens' scores, and the hidden states that those came from."""
        targets = answer_tokens(pairs, self.device)
        count_pass(self.head_flops * len(targets) * (self._head_passes if torch.is_grad_enabled() else 1), self.hf)
        if self.chunked:
            states = self.states(pairs)
            return self.head.score(states, targets, temperature, entropy, token_loss, masks), states
        logits, states = self.stock_outputs(pairs)
        return score_logits(logits, targets, temperature, token_loss, masks), states
