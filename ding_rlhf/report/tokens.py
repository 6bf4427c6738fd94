"""One logged answer, token by token."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from ding_rlhf.data.chat.detokenize import TokenTexts
from ding_rlhf.report.shorten import as_messages, clipped, is_number, rounded

COLUMNS = ("text", "count", "advantage", "kl", "log_prob", "value")  # of a shown token
_HEAD, _TAIL = 768, 256  # the tokens that are kept of a long answer
Numbers = Sequence[float | None]


class Rollout(BaseModel):
    """What the page needs of a line of rollouts.jsonl."""

    prompt: Any
    response: str
    reward: float | None = None
    reward_parts: dict[str, float | None] = {}
    finish_reason: str = ""
    turns: list[dict[str, Any]] = []
    response_ids: list[Annotated[int, Field(ge=0, lt=2**32)]]
    tokens: list[str] | None = None
    mask: list[bool] | None = None
    log_probs: Numbers | None = None
    ref_log_probs: Numbers | None = None
    values: Numbers | None = None
    advantages: Numbers | None = None

    @model_validator(mode="after")
    def _one_entry_a_token(self) -> Self:
        for name in ("tokens", "mask", "log_probs", "ref_log_probs", "values", "advantages"):
            if (found := getattr(self, name)) is not None and len(found) != len(self.response_ids):
                raise ValueError(f"'{name}' has {len(found)} entries for {len(self.response_ids)} tokens")
        return self


class SavedTokenizer:
    """For rollouts that hold no token texts: any tokenizer in the run's folder, loaded on first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def texts(self) -> TokenTexts | None:
        from tokenizers import Tokenizer

        for place in ("model", "best", "ckpt/iter_*/description"):
            for file in self._folder.glob(f"{place}/tokenizer.json"):
                try:
                    tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8"))
                except Exception:  # the library raises nothing narrower; and a live run replaces these folders
                    continue
                return TokenTexts(functools.partial(tokenizer.decode, skip_special_tokens=False))
        return None


def shown_answer(rollout: Rollout, tokenizer: SavedTokenizer) -> dict[str, Any]:
    """Its `parts` are the model's tokens, the env's replies, and a count of what a long answer leaves out."""
    size, texts = len(rollout.response_ids), rollout.tokens
    if texts is None and tokenizer.texts is not None:
        texts = tokenizer.texts(rollout.response_ids)
    mask, nothing = rollout.mask or [True] * size, [None] * size
    log_probs = rollout.log_probs or nothing
    pairs = zip(log_probs, rollout.ref_log_probs or nothing, strict=True)
    kl = [None if mine is None or reference is None else mine - reference for mine, reference in pairs]
    own = list(itertools.compress(range(size), mask))
    left_out = set(own[_HEAD:-_TAIL])

    def token(places: list[int]) -> list[Any]:
        return [
            None if texts is None else clipped(texts[places[-1]], 200),
            len(places),
            _joined(statistics.fmean, rollout.advantages or nothing, places),
            _joined(math.fsum, kl, places),
            _joined(math.fsum, log_probs, places),
            _joined(math.fsum, rollout.values or nothing, places[:1]),
        ]

    scores = {name: score for name, score in rollout.reward_parts.items() if score or not name.endswith("/cut")}
    parts: list[dict[str, Any]] = []
    replies = _replies(rollout.turns)
    for (is_own, is_left_out), group in itertools.groupby(range(size), lambda place: (mask[place], place in left_out)):
        places = list(group)
        if is_left_out:
            parts.append({"leftOut": len(places)})
        elif is_own:
            parts.append({"tokens": [token(together) for together in _characters(places, texts)]})
        else:
            speaker, said = next(replies, ("env", ""))
            text = said if texts is None else "".join(texts[place] for place in places)
            parts.append({"reply": speaker, "count": len(places), "text": clipped(text)})
    return {
        "prompt": as_messages(rollout.prompt),
        "response": clipped(rollout.response) if texts is None else None,
        "reward": rounded(rollout.reward),
        "rewardParts": [(clipped(name, 80), rounded(score)) for name, score in scores.items()],
        "finish": rollout.finish_reason,
        "length": len(own),
        "kl": _joined(math.fsum, kl, own),
        "parts": parts,
    }


def _joined(join: Callable[[Any], float], values: Numbers, places: list[int]) -> float | None:
    found = [values[place] for place in places]
    return rounded(join(found), 3) if found and all(map(is_number, found)) else None


def _characters(places: list[int], texts: list[str] | None) -> Iterator[list[int]]:
    """Tokens that split a character go together."""
    start = 0
    for end, place in enumerate(places, 1):
        if texts is None or texts[place] or end == len(places):
            yield places[start:end]
            start = end


def _replies(turns: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Who spoke between the model's turns, and what they said."""
    for is_own, group in itertools.groupby(turns, lambda message: message.get("role") == "assistant"):
        if not is_own:
            speakers, texts = zip(*as_messages(list(group)), strict=True)
            yield ", ".join(dict.fromkeys(filter(None, speakers))), "\n".join(texts)
