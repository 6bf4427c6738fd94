"""The reward for the search task: exact match after SQuAD's normalisation (Rajpurkar et al. 2016)."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Mapping
from typing import Any

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text: str) -> str:
    """Return the text in lower case, without punctuation, articles or extra spaces."""
    text = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())


def last_answer(text: str) -> str | None:
    """Return the text in the last `<answer>` tag, or None."""
    before, _, _ = text.rpartition("</answer>")
    _, opening, answer = before.rpartition("<answer>")
    return answer if opening else None


def accepted_answers(truth: Any) -> list[str]:
    """Return the right answers, given one, a list, Search-R1's {"target": [...]} or SQuAD's {"text": [...]}."""
    if isinstance(truth, Mapping):
        return accepted_answers(truth.get("target", truth.get("text")))
    if isinstance(truth, list | tuple):
        return [text for item in truth for text in accepted_answers(item)]
    return [] if truth is None else [str(truth)]


def exact_match(
    response: str, ground_truth: Any = None, golden_answers: Any = None, answers: Any = None
) -> dict[str, float]:
    """Score 1 if the last answer matches a right one, and else 0. `has_answer` is logged as a metric.

    `response` is the model's own text, so an <answer> in a passage or in the prompt earns nothing.
    """
    wanted = accepted_answers(ground_truth) or accepted_answers(golden_answers) or accepted_answers(answers)
    if not wanted:
        raise ValueError("the row has no answer in 'answer', 'answers', 'golden_answers' or 'ground_truth'")
    answer = last_answer(response)
    if answer is None:
        return {"score": 0.0, "has_answer": 0.0}
    # An answer such as "A" normalises to nothing, which an empty <answer> must not match.
    found = normalise(answer) or answer.strip().lower()
    return {
        "score": float(any(found == (normalise(text) or text.strip().lower()) for text in wanted)),
        "has_answer": 1.0,
    }
