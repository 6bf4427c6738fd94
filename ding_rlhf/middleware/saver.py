from __future__ import annotations

import collections
import logging
import shutil
from pathlib import Path
from typing import Any

from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.randomness import random_state, set_random_state
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Context, Task
from ding_rlhf.framework.files import recover, remove_folder
from ding_rlhf.middleware.stopping import advising_on_error, saving_at_signal
from ding_rlhf.policy import plain_state
from ding_rlhf.policy.checkpoint import Checkpoint
from ding_rlhf.policy.learner import Learner

log = logging.getLogger(__name__)


class CkptSaver:
    """Writes ckpt/ every `train_freq` iterations and after the last, best/ at the best evaluation, and model/.

    It saves when an iteration is whole, wherever it stands in the list. `train_freq` 0 saves only at the end. With
    `resume`, the run goes on from the folder's latest checkpoint, if it has one. At Ctrl-C or SIGTERM it saves the
    running iteration, and `task.run` raises `Interrupted`.
    """

    reads = writes = ()

    def __init__(
        self, policy: Learner, save_dir: str | Path, train_freq: int = 10, keep: int = 2, resume: bool = False
    ) -> None:
        if train_freq < 0 or keep < 1:
            raise InputError("CkptSaver's train_freq must be 0 or more, and keep 1 or more.")
        self.train_freq = train_freq
        self._policy, self._folder, self._keep, self._resume = policy, Path(save_dir), keep, resume
        self._checkpoints = self._folder / "ckpt"
        self._has_begun = False
        self._saved = 0  # the iteration of the latest checkpoint

    def attach(self, task: Task) -> None:
        task.resuming = task.resuming or self._resume
        task.on("restore", lambda ctx: self._begin(task))
        task.on("start", self._warn_if_past_the_end)
        for event in ("start", "report"):
            task.on(event, self._policy.card.record)
        task.on("report", self._keep_best)
        task.on("checkpoint", lambda ctx: self._save_if_due(task, ctx))
        task.on("finish", lambda ctx: self._finish())

    def __call__(self, ctx: Context) -> None:
        """Nothing to do until the iteration is whole."""

    def _begin(self, task: Task) -> None:
        ranks.on_main(lambda: task.lock(self._folder))
        task.hold(advising_on_error(task, self._folder, self._what_is_safe))
        self._take_over(task)
        task.hold(saving_at_signal(task, lambda: self._save(task), self._what_is_safe))

    def _what_is_safe(self) -> str:
        if not self._saved:
            return "There is no checkpoint yet, so the run will start from the beginning."
        return f"The run is saved up to iteration {self._saved}, in {self._checkpoints}."

    def _take_over(self, task: Task) -> None:
        if self._has_begun:  # a second run in this process goes on from memory
            return
        ranks.require_shared(self._folder)
        holds_run = ranks.on_main(
            lambda: bool(Checkpoint.all_in(self._checkpoints)) or (self._folder / "model").exists()
        )
        if holds_run and not self._resume:
            raise InputError(f"{self._folder} already holds a run. Resume it, or choose another folder.")
        if self._resume:
            self._restore(task)
        plain_state.dumps(self._state(task))  # state that cannot be saved is refused now, not hours in
        self._has_begun = True

    def _restore(self, task: Task) -> None:
        checkpoint = ranks.on_main(self._latest)
        if checkpoint is None and (self._folder / "model").exists():
            raise InputError(f"{self._folder} holds a finished run but no checkpoint, so it cannot be resumed.")
        if checkpoint is None:
            log.info("%s holds no checkpoint yet, so the run starts from the beginning.", self._folder)
            return
        state = checkpoint.restore(self._policy)
        task.load_state_dict(state)
        set_random_state(state["random"])
        self._saved = task.ctx.total_step
        log.info("Resuming after iteration %d.", self._saved)

    def _warn_if_past_the_end(self, ctx: Context) -> None:
        if ctx.last_iteration is not None and self._saved > ctx.last_iteration:
            log.warning(
                "The run was to end at iteration %d, but has done %d. model/ gets the weights as they are.",
                ctx.last_iteration, self._saved,
            )  # fmt: skip

    def _latest(self) -> Checkpoint | None:
        for name in ("best", "model"):
            recover(self._folder / name)
        for leftover in self._checkpoints.glob(".iter_*"):
            recover(leftover.with_name(leftover.name.split(".")[1]))
        latest, found = Checkpoint.latest_in(self._checkpoints), Checkpoint.all_in(self._checkpoints)
        while latest is not None and (damaged := found.pop().path) != latest.path:
            aside = damaged.with_name(f"damaged_{damaged.name}")  # it must not count as one of those to keep
            shutil.rmtree(aside, ignore_errors=True)
            damaged.rename(aside)
        return latest

    def _state(self, task: Task) -> dict[str, Any]:
        return {**task.state_dict(), "policy": self._policy.state_dict(), "random": random_state()}

    def _keep_best(self, ctx: Context) -> None:
        if getattr(ctx, "best_iteration", None) == ctx.iteration:
            self._policy.export(self._folder / "best")

    def _save_if_due(self, task: Task, ctx: Context) -> None:
        if ctx.is_last or (self.train_freq and ctx.iteration % self.train_freq == 0):
            self._save(task)

    def _save(self, task: Task) -> None:
        if (iteration := task.ctx.total_step) == self._saved:
            return
        state, tensors = self._state(task), self._policy.tensors()
        if ranks.is_main():
            Checkpoint.at(self._checkpoints, iteration).write(tensors, state, self._policy.describe_with_card)
        else:
            collections.deque(tensors, maxlen=0)  # every rank helps to gather sharded tensors
        self._saved = iteration
        self._prune()

    def _prune(self) -> None:
        # Gradients that are not finite may come from the weights themselves: then the older checkpoints are the good.
        if ranks.is_main() and not self._policy.skipped_in_a_row:
            for old in Checkpoint.all_in(self._checkpoints)[: -self._keep]:
                remove_folder(old.path)

    def _finish(self) -> None:
        self._prune()  # a kill may have come between the last save and its pruning
        self._policy.export(self._folder / "model")
