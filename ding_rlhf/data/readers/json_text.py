"""A whole text as one JSON value, and the words for what is wrong with it."""

from __future__ import annotations

import json
from typing import Any

from ding_rlhf.errors import InputError, describe

_SLIPS: dict[str | tuple[str, ...], str] = {
    "```": "A Markdown fence",
    ("//", "/*", "#"): "A comment",
    "'": "Single quotes in place of double ones",
}


def parse_document(text: str | bytes, name: str, **options: Any) -> Any:
    """`name` begins the message. `options` are those of `json.loads`."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        place = f"at line {error.lineno}, column {error.colno}"
        raise InputError(f"{name} is not valid JSON ({syntax_fault(error)} {place}).") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({describe(error)}).") from error


def reject_duplicate_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """An `object_pairs_hook`, for files that people write."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key '{key}' is there twice, so the first would be lost.")
        found[key] = value
    return found


def syntax_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[max(error.pos - 80, 0) : error.pos], error.doc[error.pos : error.pos + 3]
    if before.rstrip().endswith(",") and after.startswith(("}", "]")):
        return "A comma before the closing bracket"
    slips = (cause for start, cause in _SLIPS.items() if after.startswith(start))
    return next(slips, error.msg.removesuffix(" at"))
