"""Calls in processes of their own, so that a crash, a hang or a used-up heap in one does not reach the next."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic
from typing import Any, Literal, Self

import psutil

from ding_rlhf.errors import describe, explain_failure
from ding_rlhf.redaction import hide_secrets

_SLOW_IMPORTS = (
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    *("ding_rlhf.bonus.rl_middleware", "ding_rlhf.bonus.policy", "ding_rlhf.middleware.trainer"),
)
_EXIT_SECONDS = 5  # that a process may take to end, once its work is done


@dataclass(frozen=True)
class Fault:
    kind: Literal["crashed", "timed out"]
    message: str


class Interpreter:
    """A new Python process, which imports torch once and then starts a child for each call.

    Whole processes differ in speed, by their memory layout and hash seed. So each round of a suite has its own.
    """

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._process is not None:
            self._pipe.close()  # at which it ends its child, and itself. So it does if we are killed
            _end(self._process, patience=1)
            self._process = None

    def call(self, function: Callable[[], Any], timeout: float, log: Path) -> tuple[Any, float]:
        """What `function` returns, or a `Fault`; and the seconds that it took. What it prints goes to `log`."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._threads))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, timeout, log))
            return self._pipe.recv()
        except (EOFError, OSError):
            self.__exit__()
            return Fault("crashed", "The process that starts the runs has died."), 0.0


def _serve(pipe: Connection, threads: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the suite, which then closes the pipe
    if threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking for a GPU takes none
    import torch

    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    for name in _SLOW_IMPORTS if can_fork else ():
        with contextlib.suppress(Exception):  # a run that needs the module fails with the reason
            importlib.import_module(name)
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, began = pipe.recv(), monotonic()
            pipe.send((_supervise(context, pipe, *job), monotonic() - began))
    os._exit(0)  # unloading torch takes a second


def _supervise(context: Any, pipe: Connection, function: Callable[[], Any], timeout: float, log: Path) -> Any:
    answers, theirs = context.Pipe(duplex=False)
    child, deadline = context.Process(target=_work, args=(function, log, theirs, pipe)), monotonic() + timeout
    child.start()
    try:
        while not (ready := wait([answers, pipe], 0.05)) and child.is_alive():
            if monotonic() > deadline:
                return Fault("timed out", f"It was still running after {timeout:g} s (timeout).")
        if pipe in ready:
            raise EOFError
        if answers.poll():
            answer = answers.recv()
            _end(child, patience=_EXIT_SECONDS)
            return answer
        if child.exitcode >= 0:
            return Fault("crashed", f"Its process exited with {child.exitcode}.")
        hint = " The system may have run out of memory." if child.exitcode == -signal.SIGKILL else ""
        return Fault("crashed", f"Its process was ended by {signal.Signals(-child.exitcode).name}.{hint}")
    finally:
        _end(child)


def _work(function: Callable[[], Any], log: Path, answers: Connection, suite_pipe: Connection) -> None:
    suite_pipe.close()  # or the suite would not notice our parent's death
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        answers.send(function())
    except Exception as error:
        print(hide_secrets(traceback.format_exc()), file=sys.stderr)
        failure = explain_failure(error)
        answers.send(Fault("crashed", hide_secrets(describe(error)) if failure.is_traceback else failure.message))


def _end(process: Any, patience: float = 0) -> None:
    """With all that it has started."""
    family: list[psutil.Process] = []
    if process.is_alive():
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
    process.join(patience)
    for member in [process, *family]:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.join()
