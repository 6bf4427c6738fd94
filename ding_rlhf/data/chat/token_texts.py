"""The text of each token of an answer, for showing it token by token."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_LONGEST_TRIED = 32  # a longer row of broken tokens is decoded once, at its end


class TokenTexts:
    """Joined, the texts are the answer. Where tokens split a character, the last has their text and the others ""."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._alone = functools.cache(lambda token: self._inside_a_text([token]))

    def _inside_a_text(self, ids: list[int]) -> str:
        """Some tokenizers drop the space that starts a text, so the ids are decoded after themselves."""
        once, twice = self._decode(ids), self._decode(ids + ids)
        return twice[len(once) :] if twice.startswith(once) and not once.startswith(_BROKEN) else once

    def __call__(self, ids: Sequence[int]) -> list[str]:
        texts, start = list(map(self._alone, ids)), 0
        broken = [place for place, text in enumerate(texts) if _BROKEN in text]
        for number, place in enumerate(broken):
            start = place if number == 0 or broken[number - 1] != place - 1 else start
            is_last, texts[place] = broken[number + 1 : number + 2] != [place + 1], ""
            if is_last or place - start < _LONGEST_TRIED:
                text = self._inside_a_text(list(ids[start : place + 1]))
                if is_last or not text.endswith(_BROKEN):
                    texts[place], start = text, place + 1
        return texts
