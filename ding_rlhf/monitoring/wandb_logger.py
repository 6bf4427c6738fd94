"""Weights & Biases, with its client in a process of its own.

There it can be ended if it hangs, and cannot draw from the run's random generators or take over its console.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import queue
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import psutil

from ding_rlhf import defaults
from ding_rlhf.extras import require_extra
from ding_rlhf.framework import Context, Middleware
from ding_rlhf.monitoring.dashboard import DashboardLogger, Entry, LoggerError
from ding_rlhf.redaction import hide_secrets, redacted

log = logging.getLogger(__name__)
# By its path, since importing this package would load torch there too.
_WORKER = [sys.executable, "-P", str(Path(__file__).with_name("wandb_worker.py"))]
_START_SHARE = 0.25  # of the timeout: how long the first iteration waits for the run's URL


def wandb_online_logger(
    folder: str | Path,
    *,
    project: str | None = None,
    entity: str | None = None,
    name: str | None = None,
    group: str | None = None,
    tags: Sequence[str] | None = None,
    mode: Literal["online", "offline"] | None = None,
    config: Mapping[str, Any] | None = None,
    samples: int = defaults.LOGGED_SAMPLES,
    sample_freq: int = 10,
    timeout: float = defaults.WANDB_TIMEOUT,
) -> Middleware:
    """Logs `ctx.metrics` and `config` to Weights & Biases, with its files in wandb/ in `folder`. Sets `ctx.wandb_url`.

    It adds a table of `samples` answers from each evaluation, and from training every `sample_freq` iterations. The
    end of the run waits for wandb for `timeout` seconds at most.
    """
    require_extra("wandb", "Logging to Weights & Biases")
    options = {
        "project": project or os.environ.get("WANDB_PROJECT") or "ding_rlhf",
        "name": name or os.environ.get("WANDB_NAME") or Path(folder).resolve().name,
        "tags": [tags] if isinstance(tags, str) else list(tags or ()) or None,
        "config": redacted(config or {}),
    }
    return _Wandb(folder, samples, sample_freq, options | {"entity": entity, "group": group, "mode": mode}, timeout)


class _Wandb(DashboardLogger):
    __name__ = "wandb_online_logger"

    def __init__(
        self, folder: str | Path, samples: int, sample_freq: int, options: Mapping[str, Any], timeout: float
    ) -> None:
        super().__init__(folder, samples, sample_freq)
        self._options, self._timeout = options, timeout
        self._worker: _Worker | None = None

    def _open(self, ctx: Context, is_resumed: bool, earlier: Iterable[Entry]) -> None:
        opening = {"folder": str(self._folder), "resume": is_resumed, "timeout": self._timeout, "init": self._options}
        self._worker = _Worker(itertools.chain([opening], earlier))
        self._worker.has_answered.wait(self._timeout * _START_SHARE)
        self._take_news(ctx, self._worker)

    def _write(self, ctx: Context, entry: Entry) -> None:
        assert self._worker is not None
        self._take_news(ctx, self._worker)
        self._worker.send(entry)

    def _close(self, ctx: Context, has_finished: bool) -> None:
        worker, self._worker = self._worker, None
        if worker is None:
            return
        worker.send({"exit_code": int(not has_finished)})
        is_done = worker.end(0 if self._has_failed else self._timeout)
        self._take_news(ctx, worker)
        if not is_done:
            advice = (
                f"Upload what it has by: wandb sync {self._files()}"
                if worker.has_opened
                else "It never opened the run: check the network, or set its mode to offline."
            )
            raise LoggerError(f"wandb did not finish in {self._timeout:g} s. {advice}")

    def _files(self) -> str:
        return shlex.quote(str(self._folder / "wandb")) + "/*run-*"

    def _take_news(self, ctx: Context, worker: _Worker) -> None:
        while not worker.news.empty():
            news = worker.news.get()
            if "error" in news:
                raise LoggerError(_one_line(news["error"]))
            if "trouble" in news:
                self._say_once(_one_line(news["trouble"]))
            elif news["url"]:
                ctx.wandb_url = news["url"]
                log.info("The run is on Weights & Biases at %s", news["url"])
            else:
                log.info("wandb is offline. Upload the run later by: wandb sync %s", self._files())


def _one_line(message: str) -> str:
    return " ".join(hide_secrets(message).split())[:500]


class _Worker:
    """The process of wandb_worker.py. Threads serve its pipes, so that only `end` ever waits for it."""

    def __init__(self, first_messages: Iterable[Mapping[str, Any]]) -> None:
        self.news: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.has_answered = threading.Event()
        self._outbox: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self.has_opened = self._is_killed = False
        # In a session of its own it does not get the terminal's Ctrl-C, and can log the last iteration.
        self._process = subprocess.Popen(
            _WORKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )
        messages = itertools.chain(first_messages, iter(self._outbox.get, None))
        threading.Thread(target=self._feed, args=[messages], daemon=True).start()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, message: Mapping[str, Any]) -> None:
        self._outbox.put(message)

    def _feed(self, messages: Iterable[Mapping[str, Any]]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # if the worker is gone, `_listen` says so
            for message in messages:
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                if line.startswith(b'{"'):  # a site's start-up code may print too
                    self.news.put(news := json.loads(line))
                    self.has_opened |= "url" in news
                    self.has_answered.set()
        if (code := self._process.wait()) and not self._is_killed:
            self.news.put({"error": f"wandb's process ended with status {code}."})
        self.has_answered.set()

    def end(self, patience: float) -> bool:
        """Whether it ended by itself."""
        self._outbox.put(None)
        try:
            self._listener.join(patience)
        finally:  # a Ctrl-C cuts the wait short
            self._is_killed = self._listener.is_alive()
            if self._is_killed:
                self._kill()
        return not self._is_killed

    def _kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._listener.join(5)
