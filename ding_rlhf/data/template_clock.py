"""The date and time that chat templates see.

Some templates, such as Llama 3.2's, write today's date into every prompt. A run stops the clock at its start, so that
its prompts are the same on every rank, after midnight, and after a resume.
"""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterator

# One for the process, and no context variable: prompts are also rendered on the sampler's and the rewards' threads.
_stopped_at: datetime.datetime | None = None


def now() -> datetime.datetime:
    return _stopped_at or datetime.datetime.now()


def strftime_now(pattern: str) -> str:
    """The function of that name which transformers gives to templates."""
    return now().strftime(pattern)


@contextlib.contextmanager
def stopped_at(moment: datetime.datetime) -> Iterator[None]:
    """Inside, every template sees `moment`: the actor's, a reward model's and a local judge's."""
    global _stopped_at
    before, _stopped_at = _stopped_at, moment
    try:
        yield
    finally:
        _stopped_at = before
