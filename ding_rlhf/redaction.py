"""Settings made fit to leave the machine, in a model card or for a logging service."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
# `args` go to users' own code and servers, so any text there may be a secret, whatever its name.
_SECRET_NAME = re.compile(
    r"^(args|headers|key)$|(api|access|private)[-_]?key$|(token|auth|authorization|cookie)$|secret|passw|credential",
    re.IGNORECASE,
)
_URL = re.compile(r"\b\w+://[^\s'\"]+")  # its host may be private, and any other part may hold a key
_PATH_IN_TEXT = re.compile(r"(?<![^\s'\"=(])~?/(?:[\w.@+-]+/)+")


def redacted(value: Any, is_secret: bool = False) -> Any:
    """Plain data without secrets and URLs, and with only the last part of an absolute path. Objects are only named."""
    if isinstance(value, Mapping):
        return {
            redacted(str(name)): redacted(item, is_secret or bool(_SECRET_NAME.search(str(name))))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(item, is_secret) for item in value]
    if isinstance(value, str | os.PathLike):
        return HIDDEN if is_secret else _without_places(os.fsdecode(value))
    if value is None or type(value) in (int, float, bool):
        return value
    return redacted(value.item()) if getattr(value, "shape", None) == () else f"<{type(value).__name__}>"


def _without_places(text: str) -> str:
    is_path = os.path.isabs(text) and "\n" not in text and os.path.dirname(text) != os.sep
    text = os.path.basename(os.path.normpath(text)) if is_path else text
    return _PATH_IN_TEXT.sub("", _URL.sub("<url>", text))
