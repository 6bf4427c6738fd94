"""Tokens as they are sampled, for a caller who shows or times them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ding_rlhf.data.batch import FinishReason
from ding_rlhf.generation.draft import Draft


class Token(NamedTuple):
    prompt: int  # its place in the call
    answer: int  # its place among that prompt's
    id: int
    finish_reason: FinishReason | None  # on an answer's last token


Watch = Callable[[Token], None]


def report_tokens(groups: Sequence[Sequence[Draft]], watch: Watch) -> None:
    def tell(prompt: int, answer: int, token: int, finish_reason: FinishReason | None) -> None:
        watch(Token(prompt, answer, token, finish_reason))

    for prompt, group in enumerate(groups):
        for answer, draft in enumerate(group):
            draft.on_token = functools.partial(tell, prompt, answer)
