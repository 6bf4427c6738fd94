"""Token ids back to text, a token at a time: as they are sampled, or for showing an answer token by token.

A byte-level token may hold only part of a character, which decodes to U+FFFD until the rest of it follows.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from ding_rlhf.data.chat.format import ChatFormat

_PARTIAL = "\ufffd"
_MAX_RETRIED = 32  # a longer run of partial tokens is decoded only once more, at its end


class TextStream:
    """Decodes an answer as its tokens arrive. `after` are the ids of the plain text that it continues.

    Attributes:
        text: All that has been returned so far.
    """

    def __init__(self, chat: ChatFormat, after: Sequence[int] = ()) -> None:
        self.text = ""
        self._chat, self._before, self._pending = chat, list(after), list[int]()

    def add(self, token: int) -> str:
        """Take the next token and return the new text, which is "" while the tokens end inside a character."""
        self._pending.append(token)
        piece = self._chat.decode(self._pending, self._before, specials=True)
        return "" if piece.endswith(_PARTIAL) else self._emit(piece)

    def end(self) -> str:
        """Return the text that was held back, complete or not."""
        return self._emit(self._chat.decode(self._pending, self._before, specials=True))

    def _emit(self, piece: str) -> str:
        self._before, self._pending = self._before + self._pending, []
        self.text += piece
        return piece


class TokenTexts:
    """Gives the text of each token of an answer. It caches by token id, since it runs on every logged rollout."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._decode_one = functools.cache(lambda token: self._decode_mid_text([token]))

    def __call__(self, ids: Sequence[int]) -> list[str]:
        """Return texts that join to the answer. Of tokens that split a character, the last has it and the rest ""."""
        texts = list(map(self._decode_one, ids))
        partial = [place for place, text in enumerate(texts) if _PARTIAL in text]
        for _, run in itertools.groupby(enumerate(partial), lambda pair: pair[1] - pair[0]):  # consecutive places
            places = [place for _, place in run]
            start = places[0]
            for place in places:
                texts[place] = ""
                if place == places[-1] or place - start < _MAX_RETRIED:
                    text = self._decode_mid_text(list(ids[start : place + 1]))
                    if place == places[-1] or not text.endswith(_PARTIAL):
                        texts[place], start = text, place + 1
        return texts

    def _decode_mid_text(self, ids: list[int]) -> str:
        """Decode the ids after a copy of themselves, since some tokenizers drop the space that starts a text."""
        once, twice = self._decode(ids), self._decode(ids + ids)
        return twice[len(once) :] if twice.startswith(once) and not once.startswith(_PARTIAL) else once
