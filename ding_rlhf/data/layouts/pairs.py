"""Finding the prompt in answers that hold it."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from typing import Any

from ding_rlhf.data.messages import Messages, Rendered

_HUMAN = re.compile(r"\s*Human:")
_ASSISTANT = "\n\nAssistant:"
_UNSPACED_SCRIPTS = 0x2E80  # from here on, a character is as good as a word


def common_prefix_length(*sequences: Sequence[Any]) -> int:
    """The length of the start that all have in common."""
    first, *others = sequences
    lengths = range(1, min(map(len, sequences)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: any(other[:length] != first[:length] for other in others))


def is_transcript(text: object) -> bool:
    return isinstance(text, str) and _HUMAN.match(text) is not None


def split_texts(texts: Sequence[str]) -> tuple[str, list[str]]:
    """The shared start, and the rest of each text. No word is cut, and the space before one goes with it."""
    shared = texts[0][: common_prefix_length(*texts)]
    if is_transcript(shared) and _ASSISTANT in shared:
        end = shared.rindex(_ASSISTANT) + len(_ASSISTANT)
        return Rendered(shared[:end]), [text[end:] for text in texts]
    end = min(len(shared), *(max(len(text.rstrip()) - 1, 0) for text in texts))  # every text keeps an answer
    if any(_in_word(text[end : end + 1]) for text in texts):
        while end and _in_word(shared[end - 1]):
            end -= 1
    end = len(shared[:end].rstrip())
    return Rendered(shared[:end]), [text[end:] for text in texts]


def _in_word(character: str) -> bool:
    return character.isalnum() and ord(character) < _UNSPACED_SCRIPTS


def split_conversations(conversations: Sequence[Messages]) -> tuple[Messages, list[Messages]]:
    """The shared turns, and the rest of each conversation, which is at least its last turn."""
    end = common_prefix_length(*(turns[:-1] for turns in conversations))
    return conversations[0][:end], [turns[end:] for turns in conversations]
