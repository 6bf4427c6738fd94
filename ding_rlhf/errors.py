from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A fault in what the user gave us. The command line prints it without a traceback and exits with 2."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with: the nearest of `choices`, or else all of them."""
    names = list(choices)
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(names)}."


def describe(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Puts `place`, such as a config key or a row, in front of any InputError from inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
