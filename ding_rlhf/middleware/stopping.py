"""How a run with checkpoints ends early: at a signal, or at an error. It says what is safe, and how to go on."""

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


class _Stop(BaseException):
    """Leaves the loop between two iterations, so that there is no "finish" event."""


@contextlib.contextmanager
def saving_at_signal(task: Task, save: Callable[[], None], what_is_safe: Callable[[], str]) -> Iterator[None]:
    """Around a run: a first signal, to any rank, lets the iteration end and saves it. A second does not wait."""
    received, handlers, is_main = 0, contextlib.ExitStack(), ranks.is_main()

    def notice(text: str) -> None:
        # Not through sys.stderr: the signal may have come in the middle of a write to that.
        with contextlib.suppress(OSError):
            os.write(2, f"\n{text}\n".encode(errors="backslashreplace") * is_main)

    def on_signal(number: signal.Signals) -> None:
        nonlocal received
        if not received:
            received = int(number)
            redirect_broken_pipes()
            notice(f"{number.name}: stopping once this iteration is saved. A second signal stops at once.")
            return
        notice(f"Stopping at once. {what_is_safe()} {task.resume_advice}")
        handlers.close()
        signal.raise_signal(number)
        raise KeyboardInterrupt  # if the program's own handler did not stop it

    def stop_if_asked(ctx: Context) -> None:
        if any(ranks.gather(received)):
            save()
            raise _Stop

    with handlers:
        handlers.enter_context(handle_signals(on_signal))
        handlers.callback(task.off, "next", stop_if_asked)
        task.on("next", stop_if_asked)
        with contextlib.suppress(_Stop):
            yield
        # This also holds each rank until all have cleaned up: a launcher ends the rest as soon as one exits.
        if not (number := max(ranks.gather(received))):
            return
        name = signal.Signals(number).name
        message = f"Stopped by {name}. {what_is_safe()} {task.resume_advice}"
        message = f"{name} came as the run ended, and the run is complete." if task.finish else message
        if is_main:
            print(message, file=sys.stderr, flush=True)
    if number == signal.SIGINT and hasattr(sys, "ps1"):  # a SystemExit would close the interactive session
        raise KeyboardInterrupt
    raise Interrupted(message, 128 + number)


@contextlib.contextmanager
def advising_on_error(task: Task, folder: Path, what_is_safe: Callable[[], str]) -> Iterator[None]:
    try:
        with report_full_disk(folder):  # for any step that writes files by itself
            yield
    except DiskFullError as error:
        advice = f"{what_is_safe()} Make room first. {task.resume_advice}"
        raise DiskFullError(f"{error} {advice}", error.errno) from error
    except Exception:
        if task.ctx.iteration and task.ctx.total_step and ranks.is_main():  # it had begun, and has work to lose
            log.info("An error has stopped the run. %s Mend its cause first. %s", what_is_safe(), task.resume_advice)
        raise
