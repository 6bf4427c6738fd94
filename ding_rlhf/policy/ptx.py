"""A language-modelling loss on reference text, mixed into RL as in PPO-ptx (Ouyang et al. 2022)."""

from __future__ import annotations

import random
from typing import Any

import torch

from ding_rlhf import defaults
from ding_rlhf.data.layouts.sets import PromptSet
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.errors import InputError
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.vac import LanguageVAC
from ding_rlhf.policy.supervised import LikelihoodTerm


class ReferenceText:
    """Text that the policy keeps learning to predict during RL. Give it to `multistep_trainer` as `ptx`.

    Args:
        data: A data source with a `text` column.
        weight: The weight of the mean loss per token, relative to the RL loss.
        batch_size: How many texts are drawn for each optimizer step.
        max_tokens: Of a longer text, a random window of this many tokens is used.
        seed: With the step's number, it fixes what is drawn.
    """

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

    def loss_term(self, model: LanguageVAC, step: int) -> LikelihoodTerm:
        """Return the term of the loss for optimizer step number `step`."""
        rng = random.Random(stable_key(self._seed, "ptx", step))
        limit = min(self._max_tokens, model.context)
        pairs = [self._draw(rng, model.actor.tokenizer, limit) for _ in range(self._batch_size)]
        count = sum(len(pair.answer) for pair in pairs)
        return LikelihoodTerm(pairs, torch.ones(count, dtype=torch.bool), self._weight / count, name="loss/ptx")

    def _draw(self, rng: random.Random, tokenizer: Any, limit: int) -> Pair:
        """Return at most `limit` tokens of a random text, as a pair whose prompt is only the first of them."""
        row = self._texts[rng.randrange(len(self._texts))]
        text = row.prompt
        if not isinstance(text, str):
            raise InputError(f"{row.origin}: reference text must be plain text, not messages.")
        max_characters = max(2**18, 32 * limit)  # of a longer text, only a random part is tokenised
        is_whole = len(text) <= max_characters
        if not is_whole:
            first = rng.randrange(len(text) - max_characters)
            text = text[first : first + max_characters]
        ids = list(tokenizer(text, verbose=False)["input_ids"])
        if is_whole and tokenizer.eos_token_id not in (None, *ids[-1:]):
            ids.append(tokenizer.eos_token_id)
        if len(ids) < 2:
            raise InputError(f"{row.origin}: reference text needs at least two tokens.")
        start = rng.randrange(max(len(ids) - limit, 0) + 1)
        return Pair(ids[start : start + 1], ids[start + 1 : start + limit])
