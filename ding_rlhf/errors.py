"""The package's exceptions, helpers that word their messages, and the exit code that each kind of failure gets.

Exit code 2 is for a fault in the user's input, 75 for one of the machine or of a service, and 1 for anything else.
"""

import difflib
import errno
import re
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ding_rlhf.redaction import hide_secrets

# torch's CPU allocator, CUDA's libraries and safetensors give the cause only as text.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
    r"|(?:CUDA|HIP|MPS backend)(?: error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED|^(?:OutOf)?MemoryError:"
)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
# The exceptions of the standard library, requests, httpx, aiohttp and the clients of OpenAI and Anthropic.
_SERVICE_DOWN = re.compile(
    r"^(?:Connection(?:Refused|Reset|Aborted)?Error|Connect(?:Error|Timeout)|ReadTimeout|RemoteDisconnected"
    r"|ClientConnectorError|ServerDisconnectedError|API(?:Connection|Timeout)Error|RateLimitError|InternalServerError):"
    r"|\[Errno \d+\] Connection refused"
)
_is_command_line = False  # not a ContextVar, since background threads write messages too


class RunError(Exception):
    """A failure whose message explains it. The command line prints it without a traceback, and exits with its code.

    The base class is for what is neither the input's fault nor the machine's, such as training that has diverged.
    """

    exit_code = 1

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class InputError(RunError, ValueError):
    """A fault in the user's config, data or code, which a retry cannot mend."""

    exit_code = 2


class ResourceError(RunError):
    """A fault of the machine or of a service, such as a full disk or a server that is down. A resume may succeed."""

    exit_code = 75  # EX_TEMPFAIL in sysexits.h


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to a misspelt `word`, or lists them all if none is near."""
    names = list(choices)
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(names)}."


def check_at_least(minimum: float, **arguments: float | None) -> None:
    """Refuse any of these Python arguments that is below `minimum`. None passes, for an option that is off."""
    for name, value in arguments.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be {minimum} or more, but is {value}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a Python argument that is not one of `choices`."""
    if value not in choices:
        raise InputError(f"Unknown {name} '{value}'. {suggestion(str(value), choices)}")


def describe(error: BaseException) -> str:
    """Return an exception's type and message on one short line, without secrets, to quote in a message of our own."""
    return f"{type(error).__name__}: {hide_secrets(' '.join(str(error).split()))[:500]}"


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Prefix `place`, such as a config key or a row, to any InputError or ResourceError that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except ResourceError as error:
        raise ResourceError(f"{place}: {error}") from error


def user_error_class(description: str) -> type[RunError]:
    """Return the class to raise for an exception in the user's code: ResourceError if a retry may succeed.

    It takes the text from `describe`, since the exception itself may be in another process.
    """
    is_transient = any(pattern.search(description) for pattern in (_SERVICE_DOWN, _OUT_OF_MEMORY, _DISK_FULL))
    return ResourceError if is_transient else InputError


class Failure(NamedTuple):
    """How a command reports the exception that ended it."""

    message: str  # what to print, without secrets
    exit_code: int
    is_traceback: bool = False  # true for an unexpected exception, whose message is its whole traceback


def explain_failure(error: BaseException) -> Failure:
    """Return the message and exit code for an exception that ends a command.

    Running out of memory or disk gets ResourceError's code, whichever code met it and whatever that raised in turn.
    """
    shortage = _find_shortage(error)
    if isinstance(error, RunError):
        return Failure(str(error), ResourceError.exit_code if shortage else error.exit_code)
    if shortage:
        return Failure(shortage, ResourceError.exit_code)
    text = "".join(traceback.format_exception(error)).rstrip()
    return Failure(hide_secrets(text), RunError.exit_code, is_traceback=True)


def _find_shortage(error: BaseException | None) -> str | None:
    """Return a message if the exception, or one in its chain of causes, is a lack of memory or disk."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        if not isinstance(error, RunError):
            number, text = getattr(error, "errno", None), describe(error)
            if isinstance(error, MemoryError) or number == errno.ENOMEM or _OUT_OF_MEMORY.search(text):
                cause = text.removesuffix(": ")
                return f"The machine has run out of memory ({cause}). Free some, or make the job smaller."
            if number in (errno.ENOSPC, errno.EDQUOT) or _DISK_FULL.search(text):
                return f"The disk is full ({text})."
        error = error.__cause__
    return None


# Advice is worded for the interface in use: an argument in Python, a flag on the command line.


@contextmanager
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
