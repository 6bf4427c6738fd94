from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ding_rlhf.atomic_files import check_unlocked
from ding_rlhf.bonus.edits import prepare_edits
from ding_rlhf.bonus.publishing import about_run
from ding_rlhf.config.files import chat_options
from ding_rlhf.config.layers import as_dict
from ding_rlhf.config.schema import ModelOptions, RunConfig
from ding_rlhf.config.sharding import resolve_sharding
from ding_rlhf.config.stored import secrets_notice
from ding_rlhf.console import show_log
from ding_rlhf.data.chat import template_clock
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Middleware, OnlineRLContext, Pipeline, Task
from ding_rlhf.framework import task as default_task
from ding_rlhf.framework.step import by_name, flatten, owner_of
from ding_rlhf.run.changes import ADDED_STEP
from ding_rlhf.run.fingerprints import Fingerprint, of_object
from ding_rlhf.run.folder import RunFolder, new_numbered_folder
from ding_rlhf.run.identity import fingerprint_config, template_time
from ding_rlhf.run.logs import log_progress, log_to_run_folder
from ding_rlhf.run.resume import RunRecord

if TYPE_CHECKING:
    import torch

    from ding_rlhf.data.layouts.row_set import RowSet
    from ding_rlhf.policy.learner import Learner
    from ding_rlhf.preflight.memory import Job, MemoryEstimate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingReturn:
    wandb_url: str | None
    folder: Path


class Agent(ABC):
    """A config, its run folder and its middleware list. Making one checks the config; models load on first use."""

    stage: ClassVar[str]
    step_names: Sequence[str]  # of the built-in middleware
    part_names: ClassVar[tuple[str, ...]]  # attributes that a config's middleware may ask for
    policy: Learner

    def __init__(self, cfg: RunConfig, stem: str, resume: bool, batch_size: int, allow_changes: bool = False) -> None:
        show_log()
        self.cfg: Any = cfg
        self._stem, self.resume, self.allow_changes = stem, resume, allow_changes
        self._edits = prepare_edits(cfg.middleware, self.step_names, self.part_names)
        self._sharding, precision = resolve_sharding(cfg, batch_size)
        # What every model of the run is loaded with.
        self._options: dict[str, Any] = {"precision": precision, "sharding": self._sharding, **chat_options(cfg)}
        self._ctx: Any = OnlineRLContext()
        self._record: RunRecord | None = None  # once the run has taken its folder
        self._steps_of_config: list[Middleware] = []  # once the list is built
        self._has_begun = self._is_mid_iteration = False
        self.resume_advice: Callable[[Agent], str] = _resume_advice  # the command line puts its own here

    @functools.cached_property
    def folder(self) -> Path:
        if self.cfg.exp_name:
            return Path(self.cfg.exp_name).expanduser().absolute()
        return self._ranks().on_main(lambda: new_numbered_folder(self._stem)).absolute()

    def _ranks(self) -> Any:
        from ding_rlhf.distributed import group, ranks

        group.join(self.cfg.distributed.timeout)
        return ranks

    @property
    def exp_name(self) -> str:
        return self.cfg.exp_name or str(self.folder)

    @functools.cached_property
    def middleware(self) -> Pipeline:
        """The list that `train` runs. Edit it by name."""
        pipeline = Pipeline(self._built_in_middleware())
        for edit in self._edits:
            edit.apply(pipeline, {name: getattr(self, name) for name in self.part_names})
        self._steps_of_config = list(flatten(pipeline))
        return pipeline

    @abstractmethod
    def train(self) -> TrainingReturn: ...

    @abstractmethod
    def _built_in_middleware(self) -> Iterable[Middleware]: ...

    @abstractmethod
    def _job(self, dtype: torch.dtype, token_budget: int) -> Job: ...

    def needs(self, ranks: int = 1) -> MemoryEstimate:
        """The memory and disk that the run would take on `ranks` ranks, from its models' configs alone."""
        import torch

        from ding_rlhf.distributed.hardware import compute_dtype, tuning
        from ding_rlhf.preflight.memory import estimate

        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = compute_dtype(self._options["precision"], device)
        job = self._job(dtype, self.cfg.model.token_budget or tuning(device).token_budget)
        return estimate(job, self._sharding, ranks, device)

    @abstractmethod
    def _check_models(self) -> None:
        """Refuse what can be known to be wrong without loading any weights."""

    @abstractmethod
    def _data_sets(self) -> dict[str, RowSet[Any]]:
        """The data that the run reads, whole and before any split, by config key."""

    def check(self) -> None:
        """Refuse all that a start would refuse without loading weights. It writes nothing."""
        if self.cfg.exp_name and os.environ.get("WORLD_SIZE", "1") == "1":
            check_unlocked(self.folder)  # before torch is imported, so that the answer comes at once
            self._check_folder()
        self._sharding.check_installed()
        self.cfg.log.check_installed()
        self._ranks()
        self._check_models()
        digests = self._ranks().gather({key: rows.digest() for key, rows in self._data_sets().items()})
        if differing := [key for key in digests[0] if any(other[key] != digests[0][key] for other in digests)]:
            raise InputError(f"The ranks have read different rows for {differing[0]}. Each must see the same data.")
        if self._takes_over:
            self._ranks().on_main(self._make_record)

    def rehearse(self) -> None:
        """A dry run: `check`, start and stop what the run needs beside its models, and say what a resume would do."""
        self.check()
        with contextlib.ExitStack() as stack:
            self._open(stack)
        if self.resume:
            self._ranks().on_main(self._rehearse_resume)

    def _rehearse_resume(self) -> None:
        from ding_rlhf.run.checkpoint import Checkpoint

        checkpoint = Checkpoint.latest_in(self.folder / "ckpt") if self._takes_over else None
        if checkpoint is None:
            log.info("There is no checkpoint to go on from, so the run would start from the beginning.")
            return
        log.info("The run would go on from %s.", checkpoint.path)
        self._make_record().announce()

    @property
    def _takes_over(self) -> bool:
        """Whether the next start resumes what another agent has left in the folder."""
        return bool(self.resume and self.cfg.exp_name) and not self._has_begun

    @functools.cached_property
    def _made_of(self) -> dict[str, Fingerprint]:
        return fingerprint_config(self.cfg, self._data_sets())

    def _added_steps(self) -> dict[str, Fingerprint]:
        """The steps that a script has put into `middleware`, which no config key names."""
        if "middleware" not in vars(self):
            return {}
        known = set(map(id, self._steps_of_config))
        added = [step for step in flatten(self.middleware) if id(step) not in known]
        return {ADDED_STEP + name: of_object(step) for name, step in by_name(added).items()}

    def _trained_rows(self) -> int:
        """The training rows, counted as release 0.2.0 did: only its supervised stages held any out."""
        return len(getattr(self, "train_rows", None) or self._data_sets()["data.train"])

    def _make_record(self) -> RunRecord:
        parts = self._made_of | self._added_steps()
        if self._takes_over:
            RunFolder(self.folder).check_resumable()
            rows = self._trained_rows()
            return RunRecord.of_resume(self.folder, self.stage, self.cfg, parts, rows, self.allow_changes)
        return RunRecord.of_new_run(parts, template_clock.now())

    def check_fits(self, ranks: int) -> None:
        """Refuse a run that cannot fit this machine's memory on so many ranks."""
        from ding_rlhf.preflight.memory import refuse_if_too_large

        refuse_if_too_large(self, ranks)

    def _run(self, iterations: int | None) -> TrainingReturn:
        if self._is_mid_iteration:
            raise InputError("Training was cut off inside an iteration. Make the agent again, with resume=True.")
        self.check()
        ranks = self._ranks()
        self.check_fits(ranks.world_size())
        with (
            contextlib.ExitStack() as stack,
            (default_task if default_task.is_idle else Task()).start(self._ctx) as task,
        ):
            self._open(stack)
            folder = self.folder
            self._record = record = ranks.on_main(lambda: self._take_folder(task))
            ranks.require_shared(folder)
            if ranks.is_main():
                stack.enter_context(log_to_run_folder(folder))
            stack.enter_context(self._template_clock())
            log.info("The run folder is %s.", self.folder)
            if notice := secrets_notice(as_dict(self.cfg)):
                log.info("%s", notice)
            if not self._has_begun:
                record.announce()
            task.resume_advice = self.resume_advice(self)
            task.on("start", self._begin)
            for step in self.middleware:
                if saver := owner_of(step, "leave_identity_to_agent"):
                    saver.leave_identity_to_agent(str(record.identity.scale))
                    saver.card.about = about_run(self)
                task.use(step)
            task.on("report", log_progress)
            try:
                task.run(iterations)
            finally:
                self._ctx, self._is_mid_iteration = task.ctx.renew(), task.ctx.iteration > task.ctx.total_step
        return TrainingReturn(self._ctx.wandb_url, self.folder)

    def _template_clock(self) -> contextlib.AbstractContextManager[None]:
        """Inside, chat templates see the moment at which the run began."""
        if self._record is not None:
            return template_clock.frozen_at(self._record.identity.moment)
        stored = template_time(self.folder) if self._takes_over else None
        return template_clock.frozen_at(stored or self._ranks().on_main(template_clock.now))

    def _open(self, stack: contextlib.ExitStack) -> None:  # noqa: B027 - only RL has anything to start
        """Start what the run needs beside its models, before any weights load."""

    def _model_options(self) -> dict[str, Any]:
        from ding_rlhf.model import LoRA

        section = self.cfg.model
        own = section.model_dump(include=set(ModelOptions.model_fields))
        return own | {"lora": section.lora and LoRA(**dict(section.lora))} | self._options

    def _iterations(self, rows: int, rows_per_iteration: int, default: int) -> int:
        by_epochs = self.cfg.max_epochs and math.ceil(self.cfg.max_epochs * rows / rows_per_iteration)
        return min((limit for limit in (self.cfg.max_iter, by_epochs) if limit), default=default)

    def _check_folder(self) -> None:
        RunFolder(self.folder).check_writable(self.resume or self._has_begun)

    def _take_folder(self, task: Task) -> RunRecord:
        self._check_folder()
        task.lock(self.folder)
        self._check_folder()  # again, now that nobody else can write there
        return self._record if self._record and self._has_begun else self._make_record()

    def _begin(self, ctx: OnlineRLContext) -> None:
        is_first_start, self._has_begun = not self._has_begun, True
        record, config = self._record, {**as_dict(self.cfg), "exp_name": self.exp_name}
        assert record is not None
        if is_first_start:
            self._ranks().on_main(lambda: record.write(self.folder, self.stage, config, ctx.iteration))
        is_rate_chosen = is_first_start and any(change.key == "learn.learning_rate" for change in record.changes)
        if ctx.iteration and ctx.last_iteration and not is_rate_chosen and self._ranks().is_main():
            from ding_rlhf.run.resume import learning_rate_warning

            if warning := learning_rate_warning(self.folder, self.cfg.learn, ctx.iteration, ctx.last_iteration):
                log.warning("%s", warning)


def _resume_advice(agent: Agent) -> str:
    arguments = f"exp_name={str(agent.folder)!r}, resume=True"
    return f"To go on, make the {type(agent).__name__} again with {arguments}, and call train as before."
