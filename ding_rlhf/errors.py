from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ding_rlhf.redaction import hide_secrets


class RunError(Exception):
    """A failure whose message explains it. The command line prints it without a traceback, and exits with its code.

    Raised as itself, it is neither the input's fault nor the machine's: training has diverged, for instance.
    """

    exit_code = 1

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class InputError(RunError, ValueError):
    """A fault in what the user gave us, which a retry cannot mend."""

    exit_code = 2


class ResourceError(RunError):
    """A fault of the machine or of a service, such as a full disk or a server that is down. A resume may succeed."""

    exit_code = 75  # EX_TEMPFAIL in sysexits.h


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to end a message with: the nearest of `choices`, or else all of them."""
    names = list(choices)
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(names)}."


def describe(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    return f"{type(error).__name__}: {hide_secrets(' '.join(str(error).split()))[:500]}"


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Puts `place`, such as a config key or a row, in front of an InputError or ResourceError from inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except ResourceError as error:
        raise ResourceError(f"{place}: {error}") from error
