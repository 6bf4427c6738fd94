"""Tokens as they are sampled, for a caller who shows or times them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ding_rlhf.data.batch import FinishReason
from ding_rlhf.generation.protocol import Token, Watch
from ding_rlhf.generation.sequence import SequenceState


def report_tokens(groups: Sequence[Sequence[SequenceState]], watch: Watch) -> None:
    def tell(prompt: int, answer: int, token: int, finish_reason: FinishReason | None) -> None:
        watch(Token(prompt, answer, token, finish_reason))

    for prompt, group in enumerate(groups):
        for answer, draft in enumerate(group):
            draft.on_token = functools.partial(tell, prompt, answer)
