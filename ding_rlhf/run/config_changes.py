"""How a run's stored config differs from the one that resumes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ding_rlhf.config.layers import as_dict

_ABSENT = "<absent>"


def is_under(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of these, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


@dataclass(frozen=True)
class Change:
    key: str  # dotted, as in an override
    old: Any
    new: Any

    def is_under(self, *keys: str) -> bool:
        return is_under(self.key, *keys)

    def __str__(self) -> str:
        if self.old is _ABSENT:
            return f"adds {self.key}: {self.new}"
        if self.new is _ABSENT:
            return f"removes {self.key}, which was {self.old}"
        return f"changes {self.key} from {self.old} to {self.new}"


def changes(old: Any, new: Any, section: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """`new` is the stored form of `section`. A key that `old` predates counts as having had its default."""
    if isinstance(old, dict) and isinstance(new, dict):
        if isinstance(section, BaseModel):
            fields = type(section).model_fields.items()
            old = {n: as_dict(f.get_default(call_default_factory=True)) for n, f in fields if not f.is_required()} | old
        parts = dict(section) if isinstance(section, BaseModel) else {}
        for name in {**new, **old}:
            yield from changes(old.get(name, _ABSENT), new.get(name, _ABSENT), parts.get(name), (*path, str(name)))
    elif isinstance(old, list) and isinstance(section, list) and any(isinstance(x, BaseModel) for x in section):
        for index in range(max(len(old), len(new))):
            before, after, part = (items[index] if index < len(items) else _ABSENT for items in (old, new, section))
            yield from changes(before, after, part, (*path, str(index)))
    elif old != new:
        yield Change(".".join(path), old, new)
