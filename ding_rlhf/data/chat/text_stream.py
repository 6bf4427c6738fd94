from __future__ import annotations

from collections.abc import Sequence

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
