"""The figures of many batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ding_rlhf.bench.rollout.batch import Measurement


def summarise(batches: Sequence[Measurement]) -> dict[str, Any]:
    seconds, tokens = sum(batch.seconds for batch in batches), sum(batch.tokens for batch in batches)
    lengths = [length for batch in batches for group in batch.lengths for length in group]
    lost = {"finished_answers_waiting": _waiting, "slowest_tenth_alone": _slowest_tenth_alone}
    return {
        "batches": len(batches),
        "prompts": sum(len(batch.lengths) for batch in batches),
        "cut_prompts": sum(batch.cut_prompts for batch in batches),
        "answers": len(lengths),
        "failed_requests": sum(batch.failed for batch in batches),
        "retries": sum(batch.retries for batch in batches),
        "response_tokens": tokens,
        "seconds": seconds,
        "throughput_tokens_per_sec": tokens / seconds if seconds else None,
        "response_length": _distribution(lengths),
        "time_to_first_token": _distribution([wait for batch in batches for wait in batch.first_token]),
        "latency": _distribution([wait for batch in batches for wait in batch.latency]),
        "time_lost_to_longest": {
            name: sum(of(batch.ended) for batch in batches if batch.ended) / seconds if seconds else None
            for name, of in lost.items()
        },
        "finish_reasons": _total(batch.finish_reasons for batch in batches),
        "answers_by_url": _total(batch.answers_by_url for batch in batches),
        "errors": _total(batch.errors for batch in batches),
    }


def _waiting(ended: Sequence[float]) -> float:
    """Seconds that an answer waits for the batch's last, on average."""
    last = max(ended)
    return sum(last - moment for moment in ended) / len(ended)


def _slowest_tenth_alone(ended: Sequence[float]) -> float:
    """Seconds in which only the slowest tenth of the answers, or the slowest one, went on."""
    ordered = sorted(ended)
    others = ordered[: -max(len(ordered) // 10, 1)]
    return ordered[-1] - others[-1] if others else 0.0


def _distribution(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    points = np.percentile(values, [50, 90, 99, 100]).tolist()
    return {"mean": float(np.mean(values)), **dict(zip(("p50", "p90", "p99", "max"), points, strict=True))}


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return dict(total.most_common())
