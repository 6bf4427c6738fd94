"""A batch as JSON objects, one for each answer."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ding_rlhf.data.batch import EpisodeBatch, unpad
from ding_rlhf.data.chat.detokenize import TokenTexts


def plain(value: Any) -> Any:
    """What strict JSON can hold: tensors become lists or numbers, NaN and infinity null, and other objects text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def json_line(record: Mapping[str, Any]) -> str:
    return json.dumps(plain(record)) + "\n"  # ASCII, so that no reader splits a line at U+2028


@functools.lru_cache(maxsize=1)  # it remembers each token that it has decoded
def _token_texts(tokenizer: Any) -> TokenTexts:
    return TokenTexts(lambda ids: tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def rollouts(batch: EpisodeBatch, iteration: int, tokenizer: Any = None) -> Iterator[dict[str, Any]]:
    """With a `tokenizer` they hold each token's text, so that they can be read without the model."""
    per_token = ["response_ids", "log_probs", "ref_log_probs", "values", "advantages"]
    per_token += ["mask", "step_rewards"] if batch.turns is not None else []
    ragged = {name: unpad(found, batch.lengths) for name in per_token if (found := getattr(batch, name)) is not None}
    if tokenizer is not None:
        ragged["tokens"] = list(map(_token_texts(tokenizer), ragged["response_ids"]))
    for row in range(len(batch)):
        yield {
            "iter": iteration,
            "prompt": batch.prompts[row],
            "response": batch.responses[row],
            "reward": None if batch.scores is None else batch.scores[row],
            "reward_parts": {name: part[row] for name, part in batch.score_parts.items()},
            "finish_reason": batch.finish_reasons[row],
            "group_id": batch.group_ids[row],
            "prompt_ids": batch.prompt_ids[row],
            **({} if batch.turns is None else {"turns": batch.turns[row]}),
            **{name: rows[row] for name, rows in ragged.items()},
        }


def eval_samples(batch: EpisodeBatch) -> list[dict[str, Any]]:
    assert batch.scores is not None
    groups, first_rows = batch.group_ids.tolist(), dict[int, int]()
    return [
        plain({
            "input": batch.prompts[row],
            "output": batch.responses[row],
            "score": batch.scores[row],
            "data_source": batch.rows[row].get("data_source"),
            "batch_index": group,
            "sample_index": row - first_rows.setdefault(group, row),
            **{f"extra_{name}": part[row] for name, part in batch.score_parts.items()},
        })
        for row, group in enumerate(groups)
    ]  # fmt: skip
