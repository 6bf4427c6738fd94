"""What a sampler must know of a model that it has not loaded."""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import GenerationConfig

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.model.loading import ModelSource, quiet_transformers, stop_ids_of

_PROBE_TOKENS = 6  # shorter than a block of vLLM's prefix cache, so no probe is answered from it
_PROBE_TEXTS = (
    *("the river ran past a mill", "once upon a time there", "12 and 30 make", "why does bread rise when"),
    *("she opened the door and", "in 1850, most people", "my answer to that is", "good films are often"),
    *("after dinner we walked to", "birds that cannot fly are", "could you tell me how", "every winter the lake"),
    *("first, boil some water and", "how many legs has a", "let x be a number such", "nobody knew where he had"),
)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    name: str  # the model's
    chat: ChatFormat  # for the thread that talks to the servers, since a tokenizer is not safe to share
    embedded: int  # ids that the model can read
    size: int  # ids that it may write
    stop_ids: Sequence[int]

    @classmethod
    def of(cls, source: ModelSource, chat: ChatFormat) -> Vocabulary:
        generation = GenerationConfig.from_model_config(source.config)
        with contextlib.suppress(OSError), quiet_transformers():
            generation = GenerationConfig.from_pretrained(source.name)
        embedded = source.config.get_text_config().vocab_size
        size = min(embedded, max(chat.tokenizer.get_vocab().values()) + 1)
        return cls(source.name, chat, embedded, size, stop_ids_of(generation, chat.tokenizer))

    @functools.cached_property
    def probes(self) -> list[list[int]]:
        """Short prompts, on which two models can be compared."""
        return [self.chat.encode_answer(text)[:_PROBE_TOKENS] or [0] for text in _PROBE_TEXTS]

    def tags(self, ids: Sequence[int]) -> list[str]:
        """ASCII stand-ins for the tokens' texts, which still differ between tokenizers."""
        tokens = self.chat.tokenizer.convert_ids_to_tokens(list(ids))
        return [f"t{number}x{zlib.crc32(str(token).encode()):08x}" for number, token in zip(ids, tokens, strict=True)]

    def spells(self, ids: Sequence[int], text: str) -> bool:
        """Whether a server with this tokenizer might write `ids` so. Servers differ on spaces and special tokens."""
        if not all(0 <= token < self.embedded for token in ids):
            return False
        ids = [token for token in ids if token < self.size]
        if text and text in "".join(self.tags(ids)):
            return True
        ours = [_letters(self.chat.decode(ids, specials=specials)) for specials in (False, True)]
        return any(difflib.SequenceMatcher(None, one, _letters(text), False).ratio() > 0.6 for one in ours)


def _letters(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", "", text)
