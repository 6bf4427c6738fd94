"""The caution that goes beside an evaluation's score, wherever it is shown, if its prompts were not all held out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def training_note(metrics: Mapping[str, Any], prefix: str = "") -> str:
    """Return words that say how many evaluated prompts are also trained on, or "" if all are held out."""
    shared, evaluated = (int(metrics.get(f"{prefix}data/{name}") or 0) for name in ("also_trained", "rows"))
    if not shared:
        return ""
    return "on training prompts" if shared >= evaluated else f"{shared} of {evaluated} are training prompts"
