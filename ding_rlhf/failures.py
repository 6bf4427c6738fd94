"""What to print for an exception that ends a command, and the code to exit with."""

from __future__ import annotations

import errno
import re
import traceback
from dataclasses import dataclass

from ding_rlhf.errors import InputError, ResourceError, RunError, describe
from ding_rlhf.redaction import hide_secrets

# torch's allocator for the CPU, CUDA's libraries and safetensors give the cause only as text.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
    r"|(?:CUDA|HIP|MPS backend)(?: error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED"
)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
# The exceptions of the standard library, requests, httpx, aiohttp and the clients of OpenAI and Anthropic.
_SERVICE_FAULT = re.compile(
    r"^(?:Connection(?:Refused|Reset|Aborted)?Error|Connect(?:Error|Timeout)|ReadTimeout|RemoteDisconnected"
    r"|ClientConnectorError|ServerDisconnectedError|API(?:Connection|Timeout)Error|RateLimitError|InternalServerError):"
    r"|\[Errno \d+\] Connection refused"
)


@dataclass(frozen=True)
class Failure:
    message: str  # without secrets
    exit_code: int
    is_traceback: bool = False


def failure_of(error: BaseException) -> Failure:
    """A lack of memory or disk is the machine's fault, whichever code met it and whatever that raised in turn."""
    shortage = _shortage_behind(error)
    if isinstance(error, RunError):
        return Failure(hide_secrets(str(error)), ResourceError.exit_code if shortage else error.exit_code)
    if shortage:
        return Failure(hide_secrets(shortage), ResourceError.exit_code)
    text = "".join(traceback.format_exception(error)).rstrip()
    return Failure(hide_secrets(text), RunError.exit_code, is_traceback=True)


def kind_for_user_code(description: str) -> type[RunError]:
    """What to raise for an exception in the user's code: a service that it calls may be down, or the machine full.

    `description` is from `describe`, since the exception itself may be in another process.
    """
    patterns = (_SERVICE_FAULT, _OUT_OF_MEMORY, _DISK_FULL)
    may_pass = description.startswith("MemoryError:") or any(pattern.search(description) for pattern in patterns)
    return ResourceError if may_pass else InputError


def _shortage_behind(error: BaseException) -> str | None:
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        if not isinstance(link, RunError) and (shortage := _shortage(link)):
            return shortage
        link = link.__cause__
    return None


def _shortage(error: BaseException) -> str | None:
    number, cause = getattr(error, "errno", None), describe(error).removesuffix(": ")
    is_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"  # torch's, not imported
    if is_memory or number == errno.ENOMEM or _OUT_OF_MEMORY.search(cause):
        return f"The machine has run out of memory ({cause}). Free some, or make the job smaller."
    if number in (errno.ENOSPC, errno.EDQUOT) or _DISK_FULL.search(cause):
        return f"The disk is full ({cause})."
    return None
