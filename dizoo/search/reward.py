"""Exact match after SQuAD's normalisation (Rajpurkar et al. 2016)."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Mapping
from typing import Any

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalised(text: str) -> str:
    text = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())


def last_answer(text: str) -> str | None:
    before, _, _ = text.rpartition("</answer>")
    _, opening, answer = before.rpartition("<answer>")
    return answer if opening else None


def accepted(truth: Any) -> list[str]:
    """From one answer, a list, Search-R1's {"target": [...]} or SQuAD's {"text": [...]}."""
    if isinstance(truth, Mapping):
        return accepted(truth.get("target", truth.get("text")))
    if isinstance(truth, list | tuple):
        return [text for item in truth for text in accepted(item)]
    return [] if truth is None else [str(truth)]


def exact_match(
    response: str, ground_truth: Any = None, golden_answers: Any = None, answers: Any = None
) -> dict[str, float]:
    """`response` is the model's own text, so an <answer> in a passage or in the prompt earns nothing."""
    wanted = accepted(ground_truth) or accepted(golden_answers) or accepted(answers)
    if not wanted:
        raise ValueError("the row has no answer in 'answer', 'answers', 'golden_answers' or 'ground_truth'")
    answer = last_answer(response)
    if answer is None:
        return {"score": 0.0, "has_answer": 0.0}
    # An answer such as "A" normalises to nothing, which an empty <answer> must not match.
    found = normalised(answer) or answer.strip().lower()
    return {
        "score": float(any(found == (normalised(text) or text.strip().lower()) for text in wanted)),
        "has_answer": 1.0,
    }
