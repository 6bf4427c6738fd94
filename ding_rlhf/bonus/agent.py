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

from ding_rlhf.bonus import run_folder
from ding_rlhf.bonus.config import as_dict
from ding_rlhf.bonus.config_files import is_template_file
from ding_rlhf.bonus.edits import prepare_edits
from ding_rlhf.bonus.publishing import about_run
from ding_rlhf.bonus.schema import ModelOptions, RunConfig
from ding_rlhf.bonus.sharding import resolve_sharding
from ding_rlhf.console import show_log
from ding_rlhf.data import template_clock
from ding_rlhf.data.text import read_text
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Middleware, OnlineRLContext, Pipeline, Task
from ding_rlhf.framework import task as default_task
from ding_rlhf.framework.files import refuse_if_locked

if TYPE_CHECKING:
    import torch

    from ding_rlhf.bonus.memory import Job, Needs
    from ding_rlhf.data.row_set import RowSet
    from ding_rlhf.policy.learner import Learner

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
        self._has_begun = self._is_mid_iteration = False
        self.resume_advice: Callable[[Agent], str] = _resume_advice  # the command line puts its own here

    @functools.cached_property
    def folder(self) -> Path:
        if self.cfg.exp_name:
            return Path(self.cfg.exp_name).expanduser().absolute()
        resumed = self.cfg if self.resume else None
        return self._ranks().on_main(lambda: run_folder.numbered_folder(self._stem, resumed)).absolute()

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
        return pipeline

    @abstractmethod
    def train(self) -> TrainingReturn: ...

    @abstractmethod
    def _built_in_middleware(self) -> Iterable[Middleware]: ...

    @abstractmethod
    def _job(self, dtype: torch.dtype, token_budget: int) -> Job: ...

    def needs(self, ranks: int = 1) -> Needs:
        """The memory and disk that the run would take on `ranks` ranks, from its models' configs alone."""
        import torch

        from ding_rlhf.bonus.memory import estimate
        from ding_rlhf.distributed.hardware import compute_dtype, tuning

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
            refuse_if_locked(self.folder)  # before torch is imported, so that the answer comes at once
            self._check_folder()
        self._sharding.check_installed()
        self.cfg.log.check_installed()
        self._ranks()
        self._check_models()

    def check_fits(self, ranks: int) -> None:
        """Refuse a run that cannot fit this machine's memory on so many ranks."""
        from ding_rlhf.bonus.memory import refuse_if_too_large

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
            ranks.on_main(lambda: self._take_folder(task))
            ranks.require_shared(folder)
            log.info("The run folder is %s.", self.folder)
            task.resume_advice = self.resume_advice(self)
            task.on("start", self._begin)
            for step in self.middleware:
                task.use(step)
            try:
                task.run(iterations)
            finally:
                self._ctx, self._is_mid_iteration = task.ctx.renew(), task.ctx.iteration > task.ctx.total_step
        return TrainingReturn(self._ctx.wandb_url, self.folder)

    def _template_clock(self) -> contextlib.AbstractContextManager[None]:
        """Inside, chat templates see the moment at which the run began."""
        return template_clock.stopped_at(template_clock.now())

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
        run_folder.refuse_to_overwrite(self.folder, self.resume or self._has_begun)

    def _take_folder(self, task: Task) -> None:
        self._check_folder()
        task.lock(self.folder)
        self._check_folder()  # again, now that nobody else can write there
        if self.resume and not self._has_begun:
            run_folder.check_resume(self.folder, self.stage, self.cfg)

    def _begin(self, ctx: OnlineRLContext) -> None:
        self._has_begun = True
        self.policy.card.about = about_run(self)
        config = {**as_dict(self.cfg), "exp_name": self.exp_name}
        self._ranks().on_main(lambda: run_folder.record(self.folder, self.stage, config))


def _resume_advice(agent: Agent) -> str:
    arguments = f"exp_name={str(agent.folder)!r}, resume=True"
    return f"To go on, make the {type(agent).__name__} again with {arguments}, and call train as before."


def chat_options(cfg: RunConfig) -> dict[str, Any]:
    template = cfg.chat_template
    if template and is_template_file(template):
        if not Path(template).is_file():
            raise InputError(f"chat_template must be a Jinja template or a file of one, but {template} does not exist.")
        template = read_text(Path(template))
    return {
        "chat_template": template,
        "chat_template_kwargs": cfg.chat_template_kwargs,
        "system_prompt": cfg.system_prompt,
    }
