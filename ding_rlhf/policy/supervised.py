"""Losses on fixed data. Each says how a row becomes tokens, and what a batch of those costs."""

from __future__ import annotations

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ding_rlhf import defaults
from ding_rlhf.data import Demonstration, Preference, encode_demonstration, encode_preference, end_of_turn_ids
from ding_rlhf.data.chat.overlong import Overlong, drop_old_turns_of_row
from ding_rlhf.data.chat.training_ids import demonstration_fits
from ding_rlhf.data.splits import content_key, generic_prompts, prompt_key
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation.ranking import ranking_intervals
from ding_rlhf.model.pairs import Pair, sequences_to_pairs
from ding_rlhf.policy.language import LanguagePolicy
from ding_rlhf.policy.learner import Learner
from ding_rlhf.policy.reward_learner import RewardLearner
from ding_rlhf.rl_utils import preference


@dataclass(frozen=True)
class Example:
    """One row as tokens. `ctx.train_data` is a list of these in the supervised stages."""

    row: Any
    pairs: list[Pair]  # one for a demonstration; for a preference, one for each answer, the best first
    is_cut: bool
    trained: Sequence[bool] = ()  # for each answer token of a demonstration

    @property
    def is_tie(self) -> bool:
        """Whether the answers of a preference have the same tokens, as they may after a cut."""
        return len(self.pairs) > 1 and all(pair == self.pairs[0] for pair in self.pairs)


class SupervisedLoss(ABC):
    """A loss on rows of data. A row is overlong if it passes `max_tokens`, or the model's context."""

    def __init__(self, learner: Learner, max_tokens: int | None = None) -> None:
        self.learner, self._chat = learner, learner.model.chat
        self.limit = min(learner.model.context, max_tokens or learner.model.context)
        # Set by `example_fetcher`: counts the rows, among those given, whose prompt is trained on.
        self.count_trained: Callable[[Sequence[Any]], int] | None = None

    def fit(self, row: Any, overlong: Overlong = "drop_turns") -> Example | None:
        """Encode a row under a rule for overlong ones. Return None if the rule skips it."""
        example = self.encode(row)
        if not example.is_cut or overlong == "cut":
            return example
        shorter = drop_old_turns_of_row(row, self.fits) if overlong == "drop_turns" else None
        return None if shorter is None else dataclasses.replace(self.encode(shorter), row=row, is_cut=True)

    def fits(self, row: Any) -> bool:
        return not self.encode(row).is_cut

    @abstractmethod
    def encode(self, row: Any) -> Example:
        """Turn a row into tokens. An overlong one is cut from its start, and marked `is_cut`.

        Where a language model's answer alone is too long, its prompt keeps a quarter of the room, and it loses its end.
        """

    @abstractmethod
    def accumulate(self, examples: Sequence[Example]) -> dict[str, float]:
        """Add the gradient of the batch's loss, and return its metrics, with "loss" among them."""

    @abstractmethod
    def evaluate(self, examples: Sequence[Example]) -> dict[str, float]: ...


def _pairs(examples: Sequence[Example]) -> list[Pair]:
    return [pair for example in examples for pair in example.pairs]


class _OnPolicy(SupervisedLoss):
    learner: LanguagePolicy
    _has_chatted = False

    def _note_chat(self, prompt: Any) -> None:
        """A model tuned on chat must stop at the end of its turn, so that token is exported as a stop id."""
        if not self._has_chatted and not self._chat.is_plain(prompt):
            self._has_chatted = True
            self.learner.add_stop_ids(end_of_turn_ids(self._chat))


class SFTLoss(_OnPolicy):
    """The mean negative log-likelihood of the assistant's tokens."""

    def fits(self, row: Demonstration) -> bool:
        return demonstration_fits(self._chat, row, self.limit)

    def encode(self, row: Demonstration) -> Example:
        self._note_chat(row.prompt)
        whole, trained = encode_demonstration(self._chat, row, self.limit)
        end = len(trained) - trained[::-1].index(True) if any(trained) else 0
        answer = max((place + 1 for place in range(end) if not trained[place]), default=0)
        stop = min(end, answer + self.limit - min(answer, max(self.limit // 4, 1)))
        ids = self._chat.truncate_left(whole[:stop], self.limit)
        opening = next((n for n in range(len(ids)) if ids[n:] == whole[stop - len(ids) + n : stop]), 0)
        trained = [flag and place >= max(opening, 1) for place, flag in enumerate(trained[stop - len(ids) : stop])]
        if not any(trained):
            raise InputError("no token is left to train on.")
        first = trained.index(True)
        return Example(row, [Pair(ids[:first], ids[first:])], len(ids) < end, trained[first:])

    def accumulate(self, examples: Sequence[Example]) -> dict[str, float]:
        pairs, total = _pairs(examples), sum(sum(example.trained) for example in examples)

        def loss(rows: list[int]) -> tuple[Tensor, Tensor]:
            weights = self._mask([examples[row] for row in rows]).to(self.learner.model.device) / total

            def token_loss(log_probs: Tensor, entropy: Tensor, part: slice) -> Tensor:
                return -(weights[part] * log_probs).sum()

            out = self.learner.engine([pairs[row] for row in rows], "compute_actor", token_loss=token_loss)
            return out.loss, out.log_probs

        return self._metrics(examples, self.learner.accumulate(pairs, loss))

    def evaluate(self, examples: Sequence[Example]) -> dict[str, float]:
        return self._metrics(examples, self.learner.score(_pairs(examples)))

    @staticmethod
    def _mask(examples: Sequence[Example]) -> Tensor:
        return torch.tensor([flag for example in examples for flag in example.trained])

    def _metrics(self, examples: Sequence[Example], log_probs: list[Tensor]) -> dict[str, float]:
        trained = torch.cat(log_probs)[self._mask(examples)]
        return {"loss": -float(trained.mean()), "tokens/trained": len(trained)}


class _RankingLoss(SupervisedLoss):
    """Bradley-Terry over every two answers of a row. A subclass says what an answer's score is."""

    centring = 0.0

    @staticmethod
    def _comparisons(examples: Sequence[Example], device: torch.device | None = None) -> preference.Comparisons:
        sizes, margins = [len(e.pairs) for e in examples], [float(e.row.margin) for e in examples]
        return preference.comparisons(sizes, margins, device)

    def _accumulate(
        self, examples: Sequence[Example], run: Callable[[list[int]], tuple[Tensor, Tensor]]
    ) -> list[Tensor]:
        """`run(rows)` gives those pairs' scores, and their outputs."""
        ends = list(itertools.accumulate(len(example.pairs) for example in examples))
        rows_of = [range(end - len(example.pairs), end) for end, example in zip(ends, examples, strict=True)]
        starting_at = {rows[0]: example for rows, example in zip(rows_of, examples, strict=True)}

        def loss(rows: list[int]) -> tuple[Tensor, Tensor]:
            scores, outputs = run(rows)
            compared = self._comparisons([starting_at[row] for row in rows if row in starting_at], scores.device)
            return preference.bradley_terry_loss(scores, compared, self.centring) / len(examples), outputs

        return self.learner.accumulate(_pairs(examples), loss, together=rows_of)

    def _gaps(self, examples: Sequence[Example], scores: Tensor) -> tuple[Tensor, Tensor]:
        """For each comparison, by how much the better answer leads in score, and in characters."""
        compared = self._comparisons(examples)
        lengths = torch.tensor([len(answer) for example in examples for answer in example.row.answers])
        return scores[compared.better] - scores[compared.worse], lengths[compared.better] - lengths[compared.worse]

    def _metrics(self, examples: Sequence[Example], scores: Tensor) -> dict[str, float]:
        compared = self._comparisons(examples)
        gaps, length_gaps = self._gaps(examples, scores)
        return {
            "loss": float(preference.bradley_terry_loss(scores, compared, self.centring)) / len(examples),
            "accuracy": preference.accuracy(gaps),
            "calibration_error": preference.calibration_error(gaps),
            "length/correlation": preference.gap_correlation(gaps, length_gaps),
            "length/accuracy": preference.accuracy(length_gaps),
            "score/gap": float(gaps.mean()),
            "score/mean": float(scores.mean()),
            "comparisons": len(gaps),
        }

    def _evaluation(self, examples: Sequence[Example], scores: Tensor) -> dict[str, float]:
        """The metrics of a batch, and the intervals that say whether its accuracy means anything."""
        rows_of = Counter(prompt_key(example.row) for example in examples)
        generic, clusters = generic_prompts(rows_of), []
        for example in examples:
            key = prompt_key(example.row)
            clusters += [content_key(example.row) if key in generic else key] * math.comb(len(example.pairs), 2)
        model, longer = (preference.credit(gaps).tolist() for gaps in self._gaps(examples, scores))
        return self._metrics(examples, scores) | ranking_intervals(model, longer, clusters)


class RewardLoss(_RankingLoss):
    def __init__(self, learner: RewardLearner, max_tokens: int | None = None, centring: float = 0.0) -> None:
        super().__init__(learner, max_tokens)
        self.centring = centring

    def encode(self, row: Preference) -> Example:
        whole = [self._chat.encode_exchange(row.prompt, answer, self.limit) for answer in row.answers]
        if not all(whole):
            raise InputError("the tokenizer finds no tokens in an answer.")
        pairs = sequences_to_pairs([self._chat.truncate_left(ids, self.limit) for ids in whole], [0] * len(whole))
        return Example(row, pairs, max(map(len, whole)) > self.limit)

    def accumulate(self, examples: Sequence[Example]) -> dict[str, float]:
        pairs = _pairs(examples)

        def run(rows: list[int]) -> tuple[Tensor, Tensor]:
            scores = self.learner.engine([pairs[row] for row in rows])
            return scores, scores

        return self._metrics(examples, torch.cat(self._accumulate(examples, run)))

    def evaluate(self, examples: Sequence[Example]) -> dict[str, float]:
        return self._evaluation(examples, torch.cat(self.learner.infer(_pairs(examples), self.learner.engine)))


class DPOLoss(_RankingLoss, _OnPolicy):
    """Rafailov et al. 2023: an answer's score is `beta` times its log-ratio to the reference."""

    def __init__(self, learner: LanguagePolicy, max_tokens: int | None = None, beta: float = defaults.DPO_BETA) -> None:
        super().__init__(learner, max_tokens)
        self.beta = beta

    def encode(self, row: Preference) -> Example:
        self._note_chat(row.prompt)
        whole, answers = encode_preference(self._chat, row, self.limit)
        longest = max(map(len, answers))
        prompt = self._chat.truncate_left(whole, max(self.limit - longest, self.limit // 4, 1))
        pairs = [Pair(prompt, answer[: self.limit - len(prompt)]) for answer in answers]
        return Example(row, pairs, len(whole) + longest > self.limit)

    def _reference(self, pairs: Sequence[Pair]) -> Tensor:
        return _sums(self.learner.score(pairs, by_reference=True))

    def accumulate(self, examples: Sequence[Example]) -> dict[str, float]:
        pairs = _pairs(examples)
        reference = self._reference(pairs)

        def run(rows: list[int]) -> tuple[Tensor, Tensor]:
            log_probs = self.learner.engine([pairs[row] for row in rows], "compute_actor", entropy=False).log_probs
            sums = _sums(log_probs.split([len(pairs[row].answer) for row in rows]))
            return self.beta * (sums - reference[rows].to(sums.device)), log_probs

        return self._metrics(examples, self.beta * (_sums(self._accumulate(examples, run)) - reference))

    def evaluate(self, examples: Sequence[Example]) -> dict[str, float]:
        pairs = _pairs(examples)
        return self._evaluation(examples, self.beta * (_sums(self.learner.score(pairs)) - self._reference(pairs)))


def _sums(rows: Sequence[Tensor]) -> Tensor:
    return torch.stack([row.sum() for row in rows])
