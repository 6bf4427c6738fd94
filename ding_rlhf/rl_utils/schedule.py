"""Learning-rate schedules."""

import math
from typing import Literal

Schedule = Literal["constant", "linear", "cosine"]


def rate_factor(schedule: Schedule, iteration: int, total: int, warmup: int = 0) -> float:
    """Return what to multiply the learning rate by in `iteration` (from 1) of `total`. No iteration gets 0."""
    if iteration <= warmup:
        return iteration / warmup
    progress = min((iteration - warmup - 1) / max(total - warmup, 1), 1.0)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
