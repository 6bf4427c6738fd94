"""run.log: what a run has said, over all its resumes."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ding_rlhf.console import log_to_file
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.framework import Context, Interrupted

log = logging.getLogger(__name__)
_FILE_ONLY = {"file_only": True}  # the terminal has these from the progress bar and from the command
_FIGURES = ("reward/mean", "kl/mean", "length/mean", "loss", "accuracy", "learn/rate")


@contextlib.contextmanager
def log_to_run_folder(folder: Path) -> Iterator[None]:
    """Append the package's log to run.log, and then how the run ended."""
    with log_to_file(folder / "run.log"):
        try:
            yield
        except KeyboardInterrupt as stop:
            log.info("%s", stop if isinstance(stop, Interrupted) else "Stopped by a signal.", extra=_FILE_ONLY)
            raise
        log.info("The run has ended.", extra=_FILE_ONLY)


def log_progress(ctx: Context) -> None:
    keys = [key for name in _FIGURES for key in (name, f"eval/{name}") if key in ctx.metrics]
    if keys:
        figures = "  ".join(
            f"{key} {ctx.metrics[key]:.4g}" for key in sorted(keys, key=lambda k: k.startswith("eval/"))
        )
        caution = f" ({note})" if (note := training_note(ctx.metrics, "eval/")) else ""
        log.info("iter %d/%s  %s%s", ctx.iteration, ctx.last_iteration, figures, caution, extra=_FILE_ONLY)
