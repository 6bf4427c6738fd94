from __future__ import annotations

import collections
import dataclasses
import datetime
import logging
import shutil
from pathlib import Path
from typing import Any

from ding_rlhf import defaults
from ding_rlhf.advice import option
from ding_rlhf.atomic_files import recover, remove_folder
from ding_rlhf.data.chat import template_clock
from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.randomness import random_state, set_random_state
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Context, Task
from ding_rlhf.middleware.stopping import advising_on_error, saving_at_signal
from ding_rlhf.policy.learner import Learner
from ding_rlhf.run import fingerprints, plain_state
from ding_rlhf.run.best_model import BestModel
from ding_rlhf.run.checkpoint import Checkpoint, trained_rows
from ding_rlhf.run.evaluation import Selection
from ding_rlhf.run.model_card import ModelCard

log = logging.getLogger(__name__)


class CkptSaver:
    """Writes ckpt/ every `train_freq` iterations and after the last, best/ at the best evaluation, and model/.

    It saves when an iteration is whole, wherever it stands in the list. `train_freq` 0 saves only at the end. With
    `resume`, the run goes on from the folder's latest checkpoint, if it has one. At Ctrl-C or SIGTERM it saves the
    running iteration, and `task.run` raises `Interrupted`.

    A resume is refused if the list's data, reward or env have changed, unless `allow_changes` says that this is meant.
    best/ is then scored again. Steps name what they are made of by listening to the event "made_of".
    """

    reads = writes = ()

    def __init__(
        self,
        policy: Learner,
        save_dir: str | Path,
        train_freq: int = defaults.CHECKPOINT_FREQ,
        keep: int = defaults.CHECKPOINTS_KEPT,
        resume: bool = False,
        allow_changes: bool = False,
    ) -> None:
        if train_freq < 0 or keep < 1:
            raise InputError("CkptSaver's train_freq must be 0 or more, and keep 1 or more.")
        self.train_freq = train_freq
        self._policy, self._folder, self._keep, self._resume = policy, Path(save_dir), keep, resume
        self._checkpoints = self._folder / "ckpt"
        self._has_begun = False
        self._saved = 0  # the iteration of the latest checkpoint
        self._allow_changes = allow_changes
        self.card = ModelCard(policy.model.get_submodule(policy.exported).name, policy.model.chat)
        self._best = BestModel(policy, self._folder / "best", self._describe)
        self._made_of: dict[str, str] | None = None  # a digest of each part
        self._moment: datetime.datetime | None = None  # that chat templates see
        self._resumed_from: Checkpoint | None = None
        self._is_new_scale = False

    def leave_identity_to_agent(self, scale: str) -> None:
        """A run from a config has checked what it is made of before its models loaded, and names its own `scale`."""
        self._made_of, self._best.scale = {}, scale

    def attach(self, task: Task) -> None:
        task.resuming = task.resuming or self._resume
        task.on("restore", lambda ctx: self._begin(task))
        task.on("start", self._warn_if_past_the_end)
        for event in ("start", "report"):
            task.on(event, self.card.record)
        task.on("start", lambda ctx: self._review_best(task))
        task.on("report", self._best.keep_if_best)
        task.on("checkpoint", lambda ctx: self._save_if_due(task, ctx))
        task.on("finish", lambda ctx: self._finish())
        task.on("finish", self._best.say_if_untrained)

    def __call__(self, ctx: Context) -> None:
        """Nothing to do until the iteration is whole."""

    def _begin(self, task: Task) -> None:
        ranks.on_main(lambda: task.lock(self._folder))
        task.hold(advising_on_error(task, self._folder, self._what_is_safe))
        self._take_over(task)
        task.hold(template_clock.frozen_at(self._moment or template_clock.now()))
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
        if self._made_of is None:
            self._made_of = ranks.on_main(lambda: _made_of(task))
            self._best.scale = fingerprints.digest(self._made_of)
        self._moment = ranks.on_main(template_clock.now)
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
        self.card.load_state_dict(state["policy"].get("card", {}))
        self._refuse_changes(state, task)
        task.load_state_dict(state)
        self._resumed_from = checkpoint
        self._best.selection = state.get("best") and Selection(**state["best"])
        if "moment" in state:
            self._moment = datetime.datetime.fromisoformat(state["moment"])
        if state.get("scale") != self._best.scale:
            task.ctx.eval_value = task.ctx.eval_value_std = None  # or the old scale's could reach `stop_value`
            self._is_new_scale = "scale" in state
        set_random_state(state["random"])
        self._saved = task.ctx.total_step
        log.info("Resuming after iteration %d.", self._saved)

    def _refuse_changes(self, state: dict[str, Any], task: Task) -> None:
        before, now = state.get("made_of", {}), self._made_of or {}
        changed = [f"{name} has changed" for name in now if before.get(name, now[name]) != now[name]]
        if now and "made_of" not in state:
            rows_before, rows = trained_rows(state), trained_rows(task.state_dict())
            if rows_before and rows and rows_before != rows:
                changed.append(f"the training data has gone from {rows_before} rows to {rows}")
        if changed and not self._allow_changes:
            raise InputError(
                f"Since the run in {self._folder} was saved, {' and '.join(changed)}. Undo that, or, if it is meant, "
                f"add {option('allow_changes')}."
            )
        for change in changed:
            log.warning("Since the run was saved, %s.", change)

    def _review_best(self, task: Task) -> None:
        checkpoint, self._resumed_from = self._resumed_from, None
        if checkpoint is not None:
            if self._is_new_scale:
                self.card.forget_evaluations()
                task.emit("new_scale", task.ctx)
            self._best.score_again_if_stale(task, checkpoint)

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
        assert self._moment is not None
        return {
            **task.state_dict(),
            "policy": self._policy.state_dict() | {"card": self.card.state_dict()},
            "random": random_state(),
            "made_of": self._made_of,
            "moment": self._moment.isoformat(),
            "scale": self._best.scale,
            "best": self._best.selection and dataclasses.asdict(self._best.selection),
        }

    def _save_if_due(self, task: Task, ctx: Context) -> None:
        if ctx.is_last or (self.train_freq and ctx.iteration % self.train_freq == 0):
            self._save(task)

    def _save(self, task: Task) -> None:
        if (iteration := task.ctx.total_step) == self._saved:
            return
        state, tensors = self._state(task), self._policy.tensors()
        if ranks.is_main():
            Checkpoint.at(self._checkpoints, iteration).write(tensors, state, self._describe)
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
        self._policy.export(self._folder / "model", self._describe)

    def _describe(self, folder: Path) -> None:
        self._policy.describe(folder)
        self.card.write(folder)


def _made_of(task: Task) -> dict[str, str]:
    parts: dict[str, Any] = {}
    task.emit("made_of", parts)
    return {name: fingerprints.of_object(part).meaning for name, part in sorted(parts.items())}
