"""Numbers, texts and lists at the size that a page can hold."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from ding_rlhf.redaction import hide_secrets

LONGEST_TEXT = 3000


def is_number(value: Any) -> bool:
    """Finite, with room to add many of them."""
    return isinstance(value, int | float) and -1e300 < value < 1e300


def rounded(value: float | None, digits: int = 5) -> float | None:
    return float(f"{value:.{digits}g}") if is_number(value) else None


def figure(value: float) -> str:
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 3), ("h", 3600, 1.5), ("min", 60, 1.5), ("s", 1, 0.1)):
        if seconds >= size * least:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1000)} ms"


def percent(share: float) -> str:
    return f"{share:.0%}" if share > 0.005 else "<1%"


def clipped(text: str, limit: int = LONGEST_TEXT) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"


def listed(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(clipped(name, 200) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def spread(count: int, most: int) -> list[int]:
    """Up to `most` of `range(count)`: the last, the first, the middle, and so on, so that any start of it is even."""
    chosen, parts = dict.fromkeys([count - 1, 0][:count]), 2
    while len(chosen) < min(count, most):
        chosen |= dict.fromkeys((count - 1) * part // parts for part in range(1, parts, 2))
        parts *= 2
    return list(chosen)[:most]


def embedded(value: Any) -> str:
    """JSON that no text in it can break out of a script element."""
    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False)


def as_messages(prompt: Any, most: int = 12) -> list[tuple[str, str]]:
    """A prompt as (role, text) pairs. Plain text has no role."""
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        return [("", clipped(_as_text(prompt)))]
    pairs = [(clipped(_said_by(message), 80), clipped(_content(message))) for message in prompt]
    return pairs if len(pairs) <= most else [pairs[0], ("", f"[… {len(pairs) - most} messages …]"), *pairs[1 - most :]]


def _said_by(message: dict[str, Any]) -> str:
    return ": ".join(str(message[key]) for key in ("role", "name") if message.get(key))


def _content(message: dict[str, Any]) -> str:
    return "\n".join(_as_text(message[key]) for key in ("content", "tool_calls") if message.get(key))


def _as_text(value: Any) -> str:
    return hide_secrets(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
