"""A batch as JSON objects, one for each answer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ding_rlhf.atomic_files import write_file
from ding_rlhf.data.batch import EpisodeBatch, unpad
from ding_rlhf.data.chat.detokenize import TokenTexts
from ding_rlhf.distributed import ranks
from ding_rlhf.strict_json import json_line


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


def save_rollouts(batches: list[EpisodeBatch], path: Path) -> None:
    ranks.on_main(lambda: write_file(path, "".join(json_line(row) for batch in batches for row in rollouts(batch, 0))))
