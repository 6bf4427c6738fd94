"""A config as plain data that is fit to store."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ding_rlhf.tools.server_config import without_secrets

_FROM_PYTHON = ", given from Python>"


def storable(value: Any, key: str = "") -> Any:
    """Objects given from Python, and rows of data, are only named. Servers lose their secrets."""
    value = without_secrets(value) if key == "env.mcp" else value
    is_data = key.startswith("data.")
    if isinstance(value, Mapping) and not is_data:
        return {name: storable(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list) and (not is_data or all(isinstance(item, str) for item in value)):
        return [storable(item, key) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}{_FROM_PYTHON}"


def python_name(stored: Any) -> str | None:
    """The name that `storable` gave an object, even if it has since been read as a path. None for any other value."""
    found = re.search(rf"<([^/\\]+){_FROM_PYTHON}$", stored) if isinstance(stored, str) else None
    return found[1] if found else None
