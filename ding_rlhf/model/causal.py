"""`CausalLM`: a Hugging Face causal language model that gives the log-probs and entropies of answer tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ding_rlhf.errors import InputError
from ding_rlhf.model.backbone import gradient_checkpointing, padded_inputs
from ding_rlhf.model.kernels.head import OutputHead, TokenLoss, TokenScores, score_logits
from ding_rlhf.model.loading import ModelSource, stop_ids_of
from ding_rlhf.model.lora import LoRA, add_adapters, lora_for
from ding_rlhf.model.network import ComputePath, Network
from ding_rlhf.model.pairs import Pair, answer_tokens
from ding_rlhf.model.probe import is_bidirectional, why_not_chunked
from ding_rlhf.model.sampling_masks import SamplingMasks
from ding_rlhf.model.work import count_pass


class CausalLM(Network):
    """A causal language model with its tokenizer: the actor, the reference model, or a sampler's model.

    Attributes:
        embedded: How many token ids the model can read.
        vocab_size: How many it may generate. Rows of the output layer past the tokenizer's last id are padding.
        head_flops: The output layer's FLOPs for one token.
        chunked: Whether the output layer runs a chunk of tokens at a time, so that all logits never exist at once.
    """

    def __init__(
        self, model: Any, tokenizer: Any, path: ComputePath = "auto", checkpointing: bool = False, role: str = "actor"
    ) -> None:
        super().__init__(model, role, checkpointing)
        self.tokenizer = tokenizer
        self.embedded: int = model.config.get_text_config().vocab_size
        self.vocab_size: int = min(self.embedded, max(tokenizer.get_vocab().values()) + 1)
        output_weight = getattr(model.get_output_embeddings(), "weight", torch.empty(0, 0))
        self.head_flops = 2 * self.vocab_size * output_weight.shape[1]
        # In training: the logits, the hidden states' gradient and, unless it is frozen, the weight's gradient.
        self._head_products = 3 if output_weight.requires_grad else 2
        if is_bidirectional(model, lambda ids: model(input_ids=ids, use_cache=False).logits):
            raise InputError(f"'{self.name}' is not a causal language model: its tokens see later ones.")
        obstacle = why_not_chunked(model, self.vocab_size) if path == "auto" else None
        self.chunked = path == "auto" and obstacle is None
        self.choose_path(path, obstacle)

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
        """Load `model` from a hub id or a folder. A model that is already loaded is wrapped, without a copy."""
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
        """The token ids that end an answer, from the model's generation config and its tokenizer."""
        return stop_ids_of(getattr(self.hf, "generation_config", None), self.tokenizer)

    @property
    def head(self) -> OutputHead:
        """The chunked output layer, on the model's current weights."""
        return OutputHead.of(self.hf, self.vocab_size)

    def states(self, pairs: Sequence[Pair]) -> Tensor:
        return super().states(pairs) if self.chunked else self.stock_outputs(pairs)[1]

    def stock_outputs(self, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
        """Run the stock forward. Return logits [answer tokens, vocabulary] and hidden states [answer tokens, width]."""
        self.count(pairs)
        inputs, predicts_answer = padded_inputs(pairs, self.device)
        with gradient_checkpointing(self.hf, self.checkpointing):
            output = self.hf(**inputs, output_hidden_states=True)
        return output.logits[predicts_answer][:, : self.vocab_size], output.hidden_states[-1][predicts_answer]

    def forward(
        self,
        pairs: Sequence[Pair],
        temperature: float = 1.0,
        entropy: bool = False,
        token_loss: TokenLoss | None = None,
        masks: SamplingMasks | None = None,
    ) -> tuple[TokenScores, Tensor]:
        """Return the answer tokens' log-probs and entropies, and the hidden states that predict those tokens.

        `LanguageVAC.forward` describes the arguments.
        """
        targets = answer_tokens(pairs, self.device)
        products = self._head_products if torch.is_grad_enabled() else 1
        count_pass(self.head_flops * len(targets) * products, self.hf)
        if self.chunked:
            states = self.states(pairs)
            return self.head.score(states, targets, temperature, entropy, token_loss, masks), states
        logits, states = self.stock_outputs(pairs)
        return score_logits(logits, targets, temperature, token_loss, masks), states
