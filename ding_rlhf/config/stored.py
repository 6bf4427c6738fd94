"""A config as plain data that is fit to store."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ding_rlhf.config.secret_references import holds_rows, variables_of, with_references
from ding_rlhf.redaction import KeyPath
from ding_rlhf.tools.mcp_config import without_unused_keys

_FROM_PYTHON = ", given from Python>"


def storable(value: Any, key: str = "") -> Any:
    """Return a config, or its setting under the dotted `key`, as plain data without secrets.

    A secret gives way to `${NAME}`, which reading the config fills in from the environment. The name depends on the
    secret's place alone. Objects given from Python, and rows of data, are only named.
    """
    path = key_path(key)
    return with_references(_plain(value, path), path)


def key_path(key: str) -> KeyPath:
    return tuple(int(name) if name.isdecimal() else name for name in re.findall(r"[^.\[\]]+", key))


def _plain(value: Any, path: KeyPath) -> Any:
    if path == ("env", "mcp"):
        value = without_unused_keys(value)
    if isinstance(value, Mapping) and not holds_rows(value, path):
        return {name: _plain(item, (*path, name)) for name, item in value.items()}
    if isinstance(value, list) and not holds_rows(value, path):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}{_FROM_PYTHON}"


def python_name(stored: Any) -> str | None:
    """The name that `storable` gave an object, even if it has since been read as a path. None for any other value."""
    found = re.search(rf"<([^/\\]+){_FROM_PYTHON}$", stored) if isinstance(stored, str) else None
    return found[1] if found else None


def secrets_notice(config: Mapping[str, Any]) -> str:
    """What the stored config leaves out, and the variables that supply it. Empty if it leaves out nothing."""
    variables = variables_of(storable(config))
    if not variables:
        return ""
    listing = "".join(f"\n  {name} (for {key})" for name, key in variables.items())
    return (
        f"The run's folder holds no secrets. To resume or evaluate from it, set these environment variables:{listing}"
    )
