"""JSON that any parser accepts, from metrics and rows that may hold tensors or NaN."""

import json
import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Convert a value for strict JSON: tensors to lists or numbers, NaN and infinity to null, other objects to text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def json_line(record: Mapping[str, Any]) -> str:
    """Return a record as one line of JSON Lines, with its line end."""
    return json.dumps(plain(record)) + "\n"  # ASCII, so that no reader splits a line at U+2028
