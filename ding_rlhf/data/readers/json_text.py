"""Parsing a text as one JSON value, with errors that name the usual slips of people who edit JSON by hand."""

from __future__ import annotations

import json
from typing import Any

from ding_rlhf.data.readers.table import TOO_DEEP
from ding_rlhf.errors import InputError, describe

ROW_DECODER = json.JSONDecoder(strict=False)  # a tab typed inside a string is harmless
_SLIPS = {  # by what stands where the parser stopped
    ("```",): "A Markdown fence",
    ("//", "/*", "#"): "A comment",
    ("'",): "Single quotes in place of double ones",
}


def parse_json(text: str) -> Any:
    """Parse a row or a cell. The error does not say where it is from: the caller adds that."""
    try:
        return ROW_DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON ({describe_syntax_error(error)} at column {error.colno}).") from error
    except RecursionError as error:
        raise InputError(TOO_DEEP) from error
    except ValueError as error:  # such as an integer of thousands of digits
        raise InputError(f"not readable as JSON ({describe(error)}).") from error


def parse_document(text: str | bytes, name: str, **options: Any) -> Any:
    """Parse a whole file or request, which errors call `name`. `options` are those of `json.loads`."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        place = f"at line {error.lineno}, column {error.colno}"
        raise InputError(f"{name} is not valid JSON ({describe_syntax_error(error)} {place}).") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({describe(error)}).") from error


def reject_duplicate_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict, or raise if a key is repeated. It serves as an `object_pairs_hook`."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"the key '{key}' is there twice, so the first would be lost.")
        found[key] = value
    return found


def describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Return the cause of a syntax error: a known slip, or else the parser's own words."""
    before, after = error.doc[max(error.pos - 80, 0) : error.pos], error.doc[error.pos : error.pos + 3]
    if before.rstrip().endswith(",") and after.startswith(("}", "]")):
        return "A comma before the closing bracket"
    return next((slip for start, slip in _SLIPS.items() if after.startswith(start)), error.msg.removesuffix(" at"))
