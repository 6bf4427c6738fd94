"""Which run a resume means, and the config that it goes on with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ding_rlhf.bonus.schema import RunConfig

_Config = TypeVar("_Config", bound=RunConfig)


def run_config(
    given: dict[str, Any], check: Callable[[dict[str, Any]], _Config], stem: str, resume: bool, allow_changes: bool
) -> _Config:
    """Return the config that `check` makes of the user's settings."""
    return check(given)
