"""What was measured of one batch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Measurement:
    """Times are in seconds. Failed requests are in `errors` and nowhere else."""

    batch_index: int
    rows_read: int  # from the start of the data to the end of this batch
    cut_prompts: int
    seconds: float = 0.0
    lengths: list[list[int]] = field(default_factory=list)  # by prompt
    first_token: list[float] = field(default_factory=list)  # from a request's start
    latency: list[float] = field(default_factory=list)  # from a request's start to its last token
    ended: list[float] = field(default_factory=list)  # from the batch's start to a request's last token
    finish_reasons: Counter[str] = field(default_factory=Counter)
    answers_by_url: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    retries: int = 0

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.lengths))

    @property
    def failed(self) -> int:
        return sum(self.errors.values())


@dataclass
class Batch:
    measured: Measurement
    prompts: list[str]
    responses: list[list[str]]  # as `measured.lengths`
