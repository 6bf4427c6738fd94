"""Advice in errors and logs, worded for the interface in use: an argument in Python, a flag on the command line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

_is_command_line = False  # not a ContextVar, since background threads write messages too


@contextlib.contextmanager
def on_command_line() -> Iterator[None]:
    """Word all advice for the command line while this block runs."""
    global _is_command_line
    before, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = before


def advice(*, python: str, command_line: str) -> str:
    """Return whichever of the two texts suits the interface in use."""
    return command_line if _is_command_line else python


def option(name: str) -> str:
    """Return how the user turns on a boolean option: `allow_changes=True` in Python, or `--allow-changes`."""
    return advice(python=f"{name}=True", command_line="--" + name.replace("_", "-"))
