"""A language-model loss on reference text, as in PPO-ptx (Ouyang et al. 2022)."""

from __future__ import annotations

import random
from typing import Any

import torch
from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.data.layouts.prompts import PromptSet
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError
from ding_rlhf.model.pairs import Pair
from ding_rlhf.policy.language import LanguagePolicy


class ReferenceText:
    """Each step draws `batch_size` rows of the `text` column, and a random stretch of any over `max_tokens`."""

    def __init__(
        self,
        data: Any,
        weight: float,
        batch_size: int = defaults.PTX_BATCH_SIZE,
        max_tokens: int = defaults.PTX_MAX_TOKENS,
        seed: int = 0,
    ) -> None:
        self._texts = data if isinstance(data, PromptSet) else PromptSet(data, "text")
        self._weight, self._batch_size, self._max_tokens, self._seed = weight, batch_size, max_tokens, seed

    def draw(self, policy: LanguagePolicy, step: int) -> list[Pair]:
        rng, tokenizer = random.Random(stable_key(self._seed, "ptx", step)), policy.model.actor.tokenizer
        limit, pairs = min(self._max_tokens, policy.model.context), []
        most_characters = max(2**18, 32 * limit)  # of a longer text, only a random part is tokenised
        for _ in range(self._batch_size):
            row = self._texts[rng.randrange(len(self._texts))]
            if not isinstance(row.prompt, str):
                raise InputError(f"{row.origin}: reference text must be plain text, not messages.")
            text, is_whole = row.prompt, len(row.prompt) <= most_characters
            if not is_whole:
                first = rng.randrange(len(text) - most_characters)
                text = text[first : first + most_characters]
            ids = list(tokenizer(text, verbose=False)["input_ids"])
            if is_whole and tokenizer.eos_token_id not in (None, *ids[-1:]):
                ids.append(tokenizer.eos_token_id)
            if len(ids) < 2:
                raise InputError(f"{row.origin}: reference text needs at least two tokens.")
            start = rng.randrange(max(len(ids) - limit, 0) + 1)
            pairs.append(Pair(ids[start : start + 1], ids[start + 1 : start + limit]))
        return pairs

    def accumulate(self, policy: LanguagePolicy, step: int) -> float:
        """Add the weighted gradient, and return the loss per token."""
        pairs = self.draw(policy, step)
        share = self._weight / sum(len(pair.answer) for pair in pairs)

        def loss(rows: list[int]) -> tuple[Tensor, Tensor]:
            chosen = [pairs[row] for row in rows]
            out = policy.engine(chosen, "compute_actor", token_loss=lambda log_probs, *_: -share * log_probs.sum())
            return out.loss, out.log_probs

        return -float(torch.cat(policy.accumulate(pairs, loss, last=False)).mean())
