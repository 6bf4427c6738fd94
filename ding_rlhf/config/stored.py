"""A config, or its overrides, in the form that may be stored and shown: plain data without secrets."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from ding_rlhf.config.files import parse_yaml
from ding_rlhf.config.secret_references import holds_rows, insert_references, map_values, variables_of, without_indices
from ding_rlhf.redaction import KeyPath
from ding_rlhf.tools.mcp_config import without_unused_keys

_FROM_PYTHON = ", given from Python>"


def storable(value: Any, key: str = "") -> Any:
    """Return a config, or its setting under the dotted `key`, as plain data without secrets.

    Each secret becomes a `${NAME}` reference, named after its key. Objects given from Python, and rows of
    data, are replaced by their names.
    """
    path = key_path(key)
    return insert_references(_name_objects(value, path), path)


def key_path(key: str) -> KeyPath:
    """Split a key such as `reward.0.args` or `reward[0].args` into names and indices."""
    return tuple(int(name) if name.isdecimal() else name for name in re.findall(r"[^.\[\]]+", key))


def _name_objects(value: Any, path: KeyPath) -> Any:
    """Return a copy in which all that YAML cannot hold is replaced by its name."""
    if path == ("env", "mcp"):
        value = without_unused_keys(value)
    if isinstance(value, Mapping) and not holds_rows(value, path):
        return {name: _name_objects(item, (*path, name)) for name, item in value.items()}
    if isinstance(value, list) and not holds_rows(value, path):
        return [_name_objects(item, (*path, index)) for index, item in enumerate(value)]
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}{_FROM_PYTHON}"


def python_name(stored: Any) -> str | None:
    """Return the name that `storable` gave an object, even if it was since resolved as a path. Else return None."""
    found = re.search(rf"<([^/\\]+){_FROM_PYTHON}$", stored) if isinstance(stored, str) else None
    return found[1] if found else None


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a config with its value. It does not descend into rows of data."""
    if isinstance(value, Mapping | list) and not key.startswith("data."):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def first_unstored_object(config: Mapping[str, Any]) -> str | None:
    """Return the first key whose value is only the name that `storable` gave a Python object."""
    return next((key for key, value in leaves(config) if python_name(value)), None)


def secrets_notice(config: Mapping[str, Any]) -> str:
    """Return a message that lists the variables needed to resume from the stored config, or "" if there are none."""
    variables = variables_of(storable(config))
    if not variables:
        return ""
    listing = "".join(f"\n  {name} (for {key})" for name, key in variables.items())
    return (
        f"The run's folder holds no secrets. To resume or evaluate from it, set these environment variables:{listing}"
    )


def redact_overrides(overrides: Sequence[str], config: Mapping[str, Any]) -> list[str]:
    """Return the overrides with references in place of their secrets. `config` is the config that they produced."""
    given, stored = _values_by_path(config), _values_by_path(storable(config))
    references = {
        (without_indices(path), value): stored[path]
        for path, value in given.items()
        if stored.get(path, value) != value
    }
    return [_redact_override(override, references) for override in overrides]


def _values_by_path(config: Mapping[str, Any]) -> dict[KeyPath, Any]:
    values: dict[KeyPath, Any] = {}
    map_values(dict(config), lambda value, path: values.setdefault(path, value))
    return values


def _redact_override(override: str, references: Mapping[tuple[KeyPath, Any], str]) -> str:
    key, _, text = override.partition("=")
    path = key_path(key.strip())
    if (without_indices(path), text) in references:
        return f"{key}={references[without_indices(path), text]}"
    value: Any = text
    with contextlib.suppress(yaml.YAMLError, ValueError):  # a key that takes only text is not read as YAML
        value = parse_yaml(text)
    shown = map_values(value, lambda item, at: references.get((without_indices(at), item), item), path)
    # A secret that a later override replaced is not in the config.
    stored = storable(shown, key.strip())
    if "${" in str(stored) and stored != value:
        return f"{key}={json.dumps(stored, ensure_ascii=False)}"
    return override
