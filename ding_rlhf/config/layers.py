"""Layers of config put together: a task's or file's, then a dict, then `key=value` overrides."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from ding_rlhf.config.files import as_plain, parse_yaml, read_config, resolve_paths
from ding_rlhf.config.validation import nest_flat_keys, takes_only_text
from ding_rlhf.errors import InputError, describe

_LENGTHS = ("max_iter", "max_epochs")


def load_layer(cfg: Any, schema: type[BaseModel]) -> dict[str, Any]:
    """From a config file's path, a dict, an EasyDict, another agent's config, or None."""
    if isinstance(cfg, str | os.PathLike):
        return nest_flat_keys(read_config(Path(cfg)), schema)
    if isinstance(cfg, BaseModel):
        return as_dict(cfg)
    if cfg is not None and not isinstance(cfg, Mapping):
        raise InputError(f"cfg must be a dict or the path of a config file, but is a {type(cfg).__name__}.")
    return resolve_paths(nest_flat_keys(as_plain(cfg or {}), schema), Path.cwd())


def as_dict(value: Any) -> Any:
    """Unlike `model_dump`, this leaves datasets and functions as they are."""
    if isinstance(value, BaseModel):
        return {name: as_dict(item) for name, item in value}
    if not isinstance(value, list | tuple):
        return value
    if value and isinstance(value[0], dict):  # rows of data, of which there may be millions
        return list(value)
    return [as_dict(item) for item in value]


def section_of(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """For a config that has not been validated."""
    return found if isinstance(found := config.get(name), dict) else {}


def merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge, and lists replace. A run length in `upper` replaces the one in `lower`, of either kind."""
    result = {k: v for k, v in lower.items() if k not in _LENGTHS or not any(name in upper for name in _LENGTHS)}
    for key, value in upper.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merge(result[key], value) if both else value
    return result


def apply_overrides(config: Mapping[str, Any], overrides: Sequence[str], schema: type[BaseModel]) -> dict[str, Any]:
    """Each override is `section.key=value`, with a YAML value. A number in the key picks an item of a list."""
    return apply_settings(config, [_parsed(override, schema) for override in overrides], schema, Path.cwd())


def apply_settings(
    config: Mapping[str, Any], settings: Sequence[tuple[str, Any]], schema: type[BaseModel], base: Path
) -> dict[str, Any]:
    """Each setting is a dotted key and its value. Relative paths start from `base`."""
    result = merge(as_plain(config), {key: None for key, _ in settings if key in _LENGTHS})
    for key, value in settings:
        _assign(result, _path(key, schema), as_plain(value), key)
    return resolve_paths(result, base)


def _parsed(override: str, schema: type[BaseModel]) -> tuple[str, Any]:
    name, equals, text = override.partition("=")
    if not equals or not (key := name.strip()):
        raise InputError(f"'{override}' is not an override. Write key=value, such as learn.learning_rate=1e-5.")
    try:
        return key, text if takes_only_text(schema, _path(key, schema)) and text != "null" else parse_yaml(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"The value of '{key}' is not valid YAML ({describe(error)}).") from error


def _path(key: str, schema: type[BaseModel]) -> list[str]:
    path = key.replace("[", ".").replace("]", "").split(".")
    if len(path) == 1 and (section := next(iter(nest_flat_keys({key: None}, schema)))) != key:
        return [section, key]
    return path


def _assign(place: Any, path: list[str], value: Any, key: str) -> None:
    step: Any = path[0]
    if isinstance(place, list):
        if not path[0].isdecimal() or int(path[0]) > len(place):
            raise InputError(f"In '{key}', '{path[0]}' must be a place in a list of {len(place)}, counted from 0.")
        step = int(path[0])
        place.extend([None] * (step == len(place)))
    elif not isinstance(place, dict):
        raise InputError(f"Cannot set '{key}': what comes before '{path[0]}' is a value, not a section.")
    old = place[step] if isinstance(place, list) else place.get(step)
    if len(path) == 1:
        place[step] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
        return
    if old is None or isinstance(old, bool):
        place[step] = [] if path[1].isdecimal() else {}
    elif isinstance(old, dict) and path[1].isdecimal():  # a list of one, written without its brackets
        place[step] = [old]
    _assign(place[step], path[1:], value, key)
