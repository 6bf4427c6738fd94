from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ding_rlhf.chat.target import ChatSubject, find_chat_subject
from ding_rlhf.cli.quiet import quietly
from ding_rlhf.cli.results import escape_controls
from ding_rlhf.data.messages import check_text
from ding_rlhf.errors import InputError

if TYPE_CHECKING:
    from ding_rlhf.chat.session import Conversation

_RESET = "/reset"


@click.command()
@click.argument("source", metavar="RUN", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--compare", is_flag=True, help="Let the run's starting model answer too.")
@click.option("--text/--chat", "is_text", default=None, help="Continue plain text, or chat. By default, as trained.")
def chat(source: Path, overrides: tuple[str, ...], compare: bool, is_text: bool | None) -> None:
    """Talk to a trained model.

    RUN is a run, a checkpoint or a model's folder. It samples as the run's evaluation does, but for overrides such as
    temperature=0.7 max_new_tokens=200.
    """
    subject = find_chat_subject(source, overrides)
    start = subject.start if compare else None
    from ding_rlhf.chat.session import conversations

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    # How the run's data is laid out, and which path each model takes, are matters of training.
    with quietly("data", "model", "generation"), conversations(subject, start, is_text) as talks:
        _introduce(subject, talks["trained"])
        for text in _typed() if sys.stdin.isatty() else _piped():
            for name, talk in talks.items():
                if text.strip() == _RESET:
                    talk.messages.clear()
                elif text.strip():
                    _answer(talk, text, f"{name + ':':<9}" if compare else "")


def _introduce(subject: ChatSubject, talk: Conversation) -> None:
    _note(f"{subject.weights}: temperature={talk.params.temperature:g} max_new_tokens={talk.params.max_new_tokens}")
    if talk.is_text:
        _note("It continues each line as plain text. --chat puts a chat template around them instead.")
    if subject.config.get("env"):
        _note(
            "The run's tools or env are not started, and the model is not told of them: a call that it writes is only "
            "shown. `ding-rlhf evaluate` plays whole episodes."
        )
    if sys.stdin.isatty():
        _note(f"Ctrl-C stops an answer, {'' if talk.is_text else f'{_RESET} forgets the chat, '}and Ctrl-D leaves.")


def _note(text: str) -> None:
    click.secho(escape_controls(text), dim=True, err=True)


def _piped() -> Iterator[str]:
    for number, line in enumerate(sys.stdin, 1):
        try:
            yield check_text(line, "").removeprefix("\ufeff").rstrip("\r\n")
        except InputError:
            raise InputError(f"Line {number} of the input is not {sys.stdin.encoding} text.") from None


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and a history
    while True:
        try:
            if not sys.stdout.isatty():  # keep the prompt out of the file that takes the answers
                click.echo("> ", nl=False, err=True)
            yield check_text(input("> " * sys.stdout.isatty()), "")
        except InputError:
            _note(f"That line is not {sys.stdin.encoding} text.")
        except KeyboardInterrupt:
            _note("\nCtrl-D leaves.")
        except EOFError:
            click.echo(err=True)
            return


def _answer(talk: Conversation, text: str, label: str) -> None:
    def write(piece: str) -> None:
        # Later lines are indented, so that one model's answer cannot pass for the other's.
        click.echo(escape_controls(piece).replace("\n", "\n" + " " * len(label)), nl=False)

    try:
        ids = talk.pose(text)
        if ids is None:
            click.echo(label)  # in a pipe, later answers stay in step with their lines
            return
        if label:
            click.secho(label, bold=True, nl=False)
        if talk.is_text and sys.stdout.isatty():
            click.secho(escape_controls(text), dim=True, nl=False)
        is_cut = talk.answer(text, ids, write) == "length"
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        click.echo()
        _note("Stopped.")
        return
    click.echo()
    if is_cut and not talk.is_text:
        _note(f"Cut off at max_new_tokens={talk.params.max_new_tokens}.")
