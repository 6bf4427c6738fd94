"""A command's `key=value` overrides without their secrets, for advice that repeats the command."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ding_rlhf.config.files import parse_yaml
from ding_rlhf.config.secret_references import map_values, without_indices
from ding_rlhf.config.stored import key_path, storable
from ding_rlhf.redaction import KeyPath


def without_secrets(overrides: Sequence[str], config: Mapping[str, Any]) -> list[str]:
    """Return the overrides with the references that the stored `config` has. `config` is the one that they led to."""
    given, stored = _values(config), _values(storable(config))
    references = {
        (without_indices(path), value): stored[path]
        for path, value in given.items()
        if stored.get(path, value) != value
    }
    return [_shown(override, references) for override in overrides]


def _values(config: Mapping[str, Any]) -> dict[KeyPath, Any]:
    values: dict[KeyPath, Any] = {}
    map_values(dict(config), lambda value, path: values.setdefault(path, value))
    return values


def _shown(override: str, references: Mapping[tuple[KeyPath, Any], str]) -> str:
    key, _, text = override.partition("=")
    path = key_path(key.strip())
    if (without_indices(path), text) in references:
        return f"{key}={references[without_indices(path), text]}"
    value: Any = text
    with contextlib.suppress(yaml.YAMLError, ValueError):  # a key that takes only text is not read as YAML
        value = parse_yaml(text)
    shown = map_values(value, lambda item, at: references.get((without_indices(at), item), item), path)
    # A secret that a later override replaced is not in the config.
    if "${" in str(stored := storable(shown, key.strip())) and stored != value:
        return f"{key}={json.dumps(stored, ensure_ascii=False)}"
    return override
