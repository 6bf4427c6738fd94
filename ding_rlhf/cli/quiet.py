"""Silencing our own logs, for commands whose output they would clutter."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet_logs(*packages: str, below: int = logging.WARNING) -> Iterator[None]:
    """Drop what these subpackages of ding_rlhf log below a level, inside this block."""
    with ExitStack() as restore:
        for package in packages:
            logger = logging.getLogger(f"ding_rlhf.{package}")
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(max(below, logger.getEffectiveLevel()))
        yield
