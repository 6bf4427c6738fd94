"""What a sampler refuses before it begins."""

from __future__ import annotations

from collections.abc import Sequence

from ding_rlhf.errors import InputError


def check_fits(prompt: Sequence[int], answer: int, number: int, context: int, embedded: int) -> None:
    if not prompt:
        raise InputError(f"Prompt {number} has no tokens.")
    check_ids(prompt, embedded, f"Prompt {number}")
    if len(prompt) + answer > context:
        raise InputError(
            f"Prompt {number} has {len(prompt)} tokens, so an answer of {answer} (max_new_tokens) would pass the "
            f"model's context of {context}."
        )


def check_ids(ids: Sequence[int], size: int, what: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < size:
        raise InputError(f"{what} holds a token id outside the vocabulary, which runs from 0 to {size - 1}.")
