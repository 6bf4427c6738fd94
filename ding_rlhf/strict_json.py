"""JSON that any parser accepts, from metrics and rows that may hold tensors or NaN."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """What strict JSON can hold: tensors become lists or numbers, NaN and infinity null, and other objects text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def json_line(record: Mapping[str, Any]) -> str:
    return json.dumps(plain(record)) + "\n"  # ASCII, so that no reader splits a line at U+2028
