"""How a command ends: the message and the exit code for an exception or a signal."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from ding_rlhf.console import show_log
from ding_rlhf.distributed.watchdog import active_watchdog, end_every_rank
from ding_rlhf.errors import explain_failure, on_command_line
from ding_rlhf.framework import Interrupted
from ding_rlhf.framework.signals import handle_signals
from ding_rlhf.redaction import hide_secrets


class Commands(click.Group):
    """A click group that prints an expected failure as one message, and never prints a secret."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, not of the alphabet

    @on_command_line()
    def invoke(self, ctx: click.Context) -> Any:
        show_log()
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            takes_settings = error.ctx and "KEY=VALUE" in " ".join(error.ctx.command.collect_usage_pieces(error.ctx))
            if error.possibilities or not takes_settings:
                raise
            advice = "Write a setting as key=value, with no dashes."
            raise click.UsageError(f"{error.format_message()} {advice}", error.ctx) from error
        except click.ClickException as error:
            error.message = hide_secrets(error.message)  # type: ignore[misc]  # it may quote an argument
            raise
        except (click.exceptions.Exit, click.Abort):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if active_watchdog():
                sys.excepthook(type(error), error, error.__traceback__)  # it ends every rank
            if isinstance(error, KeyboardInterrupt):  # click would exit with 1, as a failed suite does
                click.echo("\nStopped by SIGINT.", err=True)
                sys.exit(130)
            failure = explain_failure(error)
            if failure.is_traceback:
                sys.excepthook = lambda *_: print(failure.message, file=sys.stderr)  # without secrets
                raise
            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(10)  # the node's first rank most likely has the same error, and its exit ends us
            click.echo(f"Error: {failure.message}", err=True)
            sys.exit(failure.exit_code)


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Exit with 130 for Ctrl-C and 143 for SIGTERM, also while models load and after a second signal."""
    received: list[signal.Signals] = []

    def interrupt(number: signal.Signals) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with handle_signals(interrupt):
        try:
            yield
        except Interrupted as stop:
            sys.exit(stop.code)
        except (KeyboardInterrupt, Exception) as error:  # an import that is cut short may raise anything
            if not received and isinstance(error, Exception):
                raise
            number = received[0] if received else signal.SIGINT
            end_every_rank(f"Stopped by {number.name}.", 128 + number)
