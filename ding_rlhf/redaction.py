"""Settings made fit to leave the machine, in a model card or for a logging service."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HIDDEN = "<hidden>"
# These go to users' own code and servers, so any text there may be a secret, whatever its name.
_PASSED_ON = ("args", "headers")
_SECRET_NAME = re.compile(
    r"(?<!prompt_)keys?$|(token|auth|authorization|cookie)$|secret|passw|passphrase|credential", re.IGNORECASE
)
_URL = re.compile(r"\b\w+://[^\s'\"]+")  # its host may be private, and any other part may hold a key
_PATH_IN_TEXT = re.compile(r"(?<![^\s'\"=(])~?/(?:[\w.@+-]+/)+")


def redacted(value: Any, hides_text: bool = False) -> Any:
    """Plain data without secrets and URLs, and with only the last part of an absolute path. Objects are only named."""
    if isinstance(value, Mapping):
        return {
            redacted(str(name)): HIDDEN if is_secret(name, item) else redacted(item, hides_text or name in _PASSED_ON)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(item, hides_text) for item in value]
    if isinstance(value, str | os.PathLike):
        return HIDDEN if hides_text else _without_places(os.fsdecode(value))
    if value is None or type(value) in (int, float, bool):
        return value
    is_scalar = getattr(value, "shape", None) == ()
    return redacted(value.item(), hides_text) if is_scalar else f"<{type(value).__name__}>"


def is_secret(name: Any, value: Any) -> bool:
    """A number too, since YAML reads a password of digits as one."""
    return bool(_SECRET_NAME.search(str(name))) and not (value is None or isinstance(value, bool))


def _without_places(text: str) -> str:
    is_path = os.path.isabs(text) and "\n" not in text and os.path.dirname(text) != os.sep
    text = _last_part(Path(os.path.normpath(text))) if is_path else text
    return _PATH_IN_TEXT.sub("", _URL.sub("<url>", text))


def _last_part(path: Path) -> str:
    """Every run's model has the same name, so it keeps the run's too. With the dots it cannot pass for a hub id."""
    is_of_a_run = path.name in ("model", "best") and os.path.isfile(path.parent / "versions.json")
    return f".../{path.parent.name}/{path.name}" if is_of_a_run else path.name


def hide_secrets(text: str) -> str:
    """Return `text` with each secret in it replaced by a mark."""
    return re.sub(r"(?<=://)([^/\s:@]*):[^/\s]+@", rf"\1:{HIDDEN}@", text)
