"""Token ids back to text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ding_rlhf.data.chat.format import ChatFormat


class TextStream:
    """Turns ids into text as they come. `after` is the plain text's ids that they continue."""

    def __init__(self, chat: ChatFormat, after: Sequence[int] = ()) -> None:
        self.text = ""
        self._chat, self._before, self._held = chat, list(after), list[int]()

    def add(self, token: int) -> str:
        """The new text: none while the tokens end inside a character."""
        self._held.append(token)
        piece = self._chat.decode(self._held, self._before, specials=True)
        return "" if piece.endswith("\ufffd") else self._release(piece)

    def end(self) -> str:
        """What was held back, whole or not."""
        return self._release(self._chat.decode(self._held, self._before, specials=True))

    def _release(self, piece: str) -> str:
        self._before, self._held = self._before + self._held, []
        self.text += piece
        return piece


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
