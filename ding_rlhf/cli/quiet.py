from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly(*packages: str, below: int = logging.WARNING) -> Iterator[None]:
    """Leaves out what these packages of ours log below a level."""
    levels = {logger: logger.level for logger in (logging.getLogger(f"ding_rlhf.{name}") for name in packages)}
    for logger in levels:
        logger.setLevel(max(below, logger.getEffectiveLevel()))
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
