"""The package's one retry loop for requests, its backoff, and the parsing of `Retry-After`."""

import contextlib
import datetime
import email.utils
import math
import random
import time
from collections.abc import Callable, Mapping

import tenacity

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds
_jitter = random.Random()  # tenacity's own jitter draws from the global generator, whose state belongs to the run


def backoff(failures: int) -> float:
    """Return the seconds to wait after so many failures in a row: exponential, with jitter."""
    return min(_FIRST_WAIT * 2 ** min(failures - 1, 32), _LONGEST_WAIT) * _jitter.uniform(0.5, 1)


def retrying(
    should_retry: Callable[[BaseException], bool], retries: float, wait: Callable[[int], float] = backoff
) -> tenacity.AsyncRetrying:
    """Return a loop that repeats an async call up to `retries` times, and then raises the call's last error.

    `wait` maps the number of failures so far to the seconds before the next try.
    """
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(should_retry),
        stop=lambda state: state.attempt_number > retries,
        wait=lambda state: wait(state.attempt_number),
        reraise=True,
    )


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a server asks us to wait, as a number or a date, or None if it names no valid time."""
    with contextlib.suppress(ValueError):
        milliseconds = float(headers.get("retry-after-ms", ""))
        if 0 <= milliseconds < math.inf:
            return milliseconds / 1000
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            date = email.utils.parsedate_to_datetime(value)
            seconds = date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
