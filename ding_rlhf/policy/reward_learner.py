from __future__ import annotations

from pathlib import Path

from ding_rlhf import defaults
from ding_rlhf.distributed.engine import AdamW
from ding_rlhf.model.saving import describe_model
from ding_rlhf.model.scorer import LanguageScorer
from ding_rlhf.policy.learner import Learner

# It starts at zero. At the body's rate, a short run would rank well but leave the scores far too close together.
NEW_HEAD_RATE_FACTOR = 10


class RewardLearner(Learner):
    """A `LanguageScorer` with its optimizer."""

    per_token = False
    exported = "scorer"

    def __init__(
        self,
        model: LanguageScorer,
        learning_rate: float = defaults.REWARD_MODEL_LEARNING_RATE,
        *,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = defaults.ADAM_BETAS,
        grad_norm: float | None = defaults.GRAD_NORM,
    ) -> None:
        adam = AdamW(betas=betas, weight_decay=weight_decay, grad_norm=grad_norm)
        super().__init__(model, {"scorer": learning_rate, "new head": learning_rate * NEW_HEAD_RATE_FACTOR}, adam)

    def _group_of(self, name: str) -> str:
        is_new = name.removeprefix("scorer.") in self.model.scorer.new_weights
        return "new head" if is_new and name.endswith(".score.weight") else "scorer"

    def describe(self, folder: Path) -> None:
        describe_model(self.model.scorer.hf, self.model.chat.tokenizer, None, folder)
