from __future__ import annotations

import contextlib
import functools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ding_rlhf.bonus.edits import prepare_edits
from ding_rlhf.config.files import chat_options
from ding_rlhf.config.schema import ModelOptions, RunConfig
from ding_rlhf.config.sharding import resolve_sharding
from ding_rlhf.console import show_log
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Middleware, OnlineRLContext, Pipeline, Task
from ding_rlhf.framework import task as default_task
from ding_rlhf.framework.step import flatten
from ding_rlhf.run.session import RunSession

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
        self.resume = resume
        self._session = RunSession(
            cfg, self.stage, stem, resume, allow_changes, self._data_sets, self._added_steps, self._trained_rows
        )
        self._edits = prepare_edits(cfg.middleware, self.step_names, self.part_names)
        self._sharding, precision = resolve_sharding(cfg, batch_size)
        # What every model of the run is loaded with.
        self._options: dict[str, Any] = {"precision": precision, "sharding": self._sharding, **chat_options(cfg)}
        self._ctx: Any = OnlineRLContext()
        self._steps_of_config: list[Middleware] = []  # once the list is built
        self._is_mid_iteration = False
        self.resume_advice: Callable[[Agent], str] = _resume_advice  # the command line puts its own here

    @property
    def folder(self) -> Path:
        return self._session.folder.path

    def _ranks(self) -> Any:
        return self._session.ranks()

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
        self._session.check_folder()
        self._sharding.check_installed()
        self.cfg.log.check_installed()
        self._ranks()
        self._check_models()
        digests = self._ranks().gather({key: rows.digest() for key, rows in self._data_sets().items()})
        if differing := [key for key in digests[0] if any(other[key] != digests[0][key] for other in digests)]:
            raise InputError(f"The ranks have read different rows for {differing[0]}. Each must see the same data.")
        self._session.check_resume()

    def rehearse(self) -> None:
        """A dry run: `check`, start and stop what the run needs beside its models, and say what a resume would do."""
        self.check()
        with contextlib.ExitStack() as stack:
            self._open(stack)
        if self.resume:
            self._ranks().on_main(self._session.log_dry_run)

    def _added_steps(self) -> list[Middleware]:
        """Return the steps that a script has put into `middleware`, which no config key names."""
        if "middleware" not in vars(self):
            return []
        known = set(map(id, self._steps_of_config))
        return [step for step in flatten(self.middleware) if id(step) not in known]

    def _trained_rows(self) -> int:
        """The training rows, counted as release 0.2.0 did: only its supervised stages held any out."""
        return len(getattr(self, "train_rows", None) or self._data_sets()["data.train"])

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
            task.resume_advice = self.resume_advice(self)
            with self._session.open(task, lambda: self.middleware):
                try:
                    task.run(iterations)
                finally:
                    self._ctx, self._is_mid_iteration = task.ctx.renew(), task.ctx.iteration > task.ctx.total_step
        return TrainingReturn(self._ctx.wandb_url, self.folder)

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


def _resume_advice(agent: Agent) -> str:
    arguments = f"exp_name={str(agent.folder)!r}, resume=True"
    return f"To go on, make the {type(agent).__name__} again with {arguments}, and call train as before."
