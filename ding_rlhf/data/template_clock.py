"""The date and time that chat templates see."""

from __future__ import annotations

import datetime


def strftime_now(pattern: str) -> str:
    """The function of that name which transformers gives to templates."""
    return datetime.datetime.now().strftime(pattern)
