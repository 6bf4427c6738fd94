"""How a run with a `CkptSaver` ends early, at a signal or an error: it says what is saved, and how to resume."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from ding_rlhf.atomic_files import DiskFullError, report_full_disk
from ding_rlhf.distributed import ranks
from ding_rlhf.framework import Context, Interrupted, Task
from ding_rlhf.framework.signals import handle_signals, redirect_broken_pipes

log = logging.getLogger(__name__)


class _LeaveLoop(BaseException):
    """Raised between two iterations, so that the task stops without its "finish" event."""


@contextlib.contextmanager
def save_on_signal(task: Task, save: Callable[[], None], describe_saved: Callable[[], str]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM around a run.

    The first signal, to any rank, lets the iteration finish, calls `save` and raises `Interrupted`. A second one stops
    the run at once. `describe_saved` returns a sentence on what a resume would start from.
    """
    received, handlers, is_main = 0, contextlib.ExitStack(), ranks.is_main()

    def notify(text: str) -> None:
        # Not through sys.stderr: the signal may have come in the middle of a write to that.
        if is_main:
            with contextlib.suppress(OSError):
                os.write(2, f"\n{text}\n".encode(errors="backslashreplace"))

    def on_signal(number: signal.Signals) -> None:
        nonlocal received
        if not received:
            received = int(number)
            redirect_broken_pipes()
            notify(f"{number.name}: stopping once this iteration is saved. A second signal stops at once.")
            return
        notify(f"Stopping at once. {describe_saved()} {task.resume_advice}")
        handlers.close()
        signal.raise_signal(number)
        raise KeyboardInterrupt  # if the program's own handler did not stop it

    def stop_if_signalled(ctx: Context) -> None:
        if any(ranks.gather(received)):
            save()
            raise _LeaveLoop

    with handlers:
        handlers.enter_context(handle_signals(on_signal))
        handlers.callback(task.off, "next", stop_if_signalled)
        task.on("next", stop_if_signalled)
        with contextlib.suppress(_LeaveLoop):
            yield
        # This also holds each rank until all have cleaned up: a launcher ends the rest as soon as one exits.
        number = max(ranks.gather(received))
        if not number:
            return
        if task.finish:
            message = f"{signal.Signals(number).name} came as the run ended, and the run is complete."
        else:
            message = f"Stopped by {signal.Signals(number).name}. {describe_saved()} {task.resume_advice}"
        if is_main:
            print(message, file=sys.stderr, flush=True)
    if number == signal.SIGINT and hasattr(sys, "ps1"):  # a SystemExit would close the interactive session
        raise KeyboardInterrupt
    raise Interrupted(message, 128 + number)


@contextlib.contextmanager
def advise_on_error(task: Task, folder: Path, describe_saved: Callable[[], str]) -> Iterator[None]:
    """When an error ends the run in `folder`, tell the user what is saved and how to resume."""
    try:
        with report_full_disk(folder):  # for any step that writes files by itself
            yield
    except DiskFullError as error:
        raise DiskFullError(f"{error} {describe_saved()} Make room first. {task.resume_advice}", error.errno) from error
    except Exception:
        if task.ctx.iteration and task.ctx.total_step and ranks.is_main():  # it had begun, and has work to lose
            log.info("An error has stopped the run. %s Fix its cause first. %s", describe_saved(), task.resume_advice)
        raise
