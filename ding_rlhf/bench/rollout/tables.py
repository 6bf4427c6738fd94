"""The three files of PaddleNLP's rollout benchmark. Each has one line for a batch."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

from ding_rlhf.bench.rollout.batch import Batch

_SPEED = ("completion_time", "throughput_tokens_per_sec")
_GLOBAL = [f"{kind}_response_tokens" for kind in ("min", "max", "avg", "total", "group_max")]
_DISPERSED = ("rollout_lengths", "min_length", "max_length", "avg_length")


def _row(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # a list of numbers prints as both Python and JSON read it
    return text.getvalue()


HEADERS = {
    "global_stats.csv": _row(["batch_index", *_GLOBAL, *_SPEED]),
    "dispersed_stats.csv": _row(["batch_index", *_DISPERSED, *_SPEED]),
    "rollout_details.jsonl": "",
}


def _spread(lengths: Sequence[int]) -> tuple[int, int, float]:
    """Zeros where every request failed, since no null is read alike by Python and JSON."""
    return (min(lengths), max(lengths), sum(lengths) / len(lengths)) if lengths else (0, 0, 0.0)


def lines_of(batch: Batch) -> dict[str, str]:
    """By file name."""
    index, lengths, seconds = batch.measured.batch_index, batch.measured.lengths, batch.measured.seconds
    speed = batch.measured.tokens / seconds
    least, most, mean = map(list, zip(*map(_spread, lengths), strict=True))
    overall = _spread([length for group in lengths for length in group])
    details = [
        {
            "batch_index": index,
            "prompt_text": prompt,
            "rollouts": [{"response": text, "token_length": size} for text, size in zip(texts, group, strict=True)],
            "total_time": seconds,
            "throughput_tokens_per_sec": speed,
        }
        for prompt, texts, group in zip(batch.prompts, batch.responses, lengths, strict=True)
    ]
    return {
        "global_stats.csv": _row([index, *overall, batch.measured.tokens, most, seconds, speed]),
        "dispersed_stats.csv": _row([index, lengths, least, most, mean, seconds, speed]),
        "rollout_details.jsonl": json.dumps(details) + "\n",  # ASCII, so that no reader splits a line at U+2028
    }
