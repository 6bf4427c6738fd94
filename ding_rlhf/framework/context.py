"""The context: the one object that an iteration's middleware read from and write to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Self, cast

from typing_extensions import TypeVar  # typing's takes a default only from Python 3.13

if TYPE_CHECKING:  # the batch needs torch, and this package must import without it
    from ding_rlhf.data.batch import EpisodeBatch

TrainData = TypeVar("TrainData", default="EpisodeBatch")


class Context:
    """What the middleware of one iteration share. A middleware may add any field.

    Each iteration gets a new context, and only the fields that were named to `keep` carry over.

    Attributes:
        total_step: How many iterations have finished. Kept.
        iteration: The running iteration, counted from 1. It is 0 before training.
        last_iteration: The iteration after which `Task.run` stops, or None if it was given no `max_step`.
        is_last: Whether the run stops after this iteration. Set it to stop the run.
        metrics: This iteration's metrics. The loggers write out whatever is put here.
        timings: The seconds spent in each middleware, by its name.
    """

    def __init__(self, **fields: Any) -> None:
        self._kept = {"total_step"}
        self.total_step = 0
        self.iteration = 0
        self.last_iteration: int | None = None
        self.is_last = False
        self.metrics: dict[str, float] = {}
        self.timings: dict[str, float] = {}
        vars(self).update(fields)

    def keep(self, *names: str) -> None:
        """Carry these fields into later iterations, and into checkpoints."""
        self._kept.update(names)

    def kept(self) -> dict[str, Any]:
        """Return the values of the kept fields, by name."""
        return {name: getattr(self, name) for name in sorted(self._kept) if hasattr(self, name)}

    def renew(self) -> Self:
        """Return a new context that holds only this one's kept fields."""
        fresh = type(self)()
        vars(fresh).update(self.kept())
        fresh.keep(*self._kept)
        return fresh

    if TYPE_CHECKING:  # middleware may add any field

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


class OnlineRLContext(Context, Generic[TrainData]):
    """The context of a training run.

    `train_data` is an `EpisodeBatch`, except in SFT, DPO and reward-model training. Their steps take an
    `OnlineRLContext[list[Example]]`.

    Attributes:
        train_data: What this iteration trains on. It is None until the collector or the fetcher has run.
        left_out_data: The answers that were sampled in this iteration but are not trained on.
        train_output: The metrics of each optimizer step of this iteration.
        eval_data: The evaluator's answers, in an iteration that evaluates.
        env_step: How many answers have been collected. Kept, as are all the fields below.
        env_episode: How many episodes have finished. Each answer is one episode.
        train_iter: How many optimizer steps have been made.
        eval_value: The mean score of the latest evaluation.
        eval_value_std: The standard deviation of its scores.
        best_iteration: The iteration in which `eval_value` was highest.
        wandb_url: The run's page on Weights & Biases.
    """

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        self.train_data: TrainData = cast(TrainData, None)  # not Optional: `declare(reads=...)` checks that it is set
        self.left_out_data: EpisodeBatch | None = None
        self.train_output: list[dict[str, float]] = []
        self.eval_data: EpisodeBatch | None = None
        self.env_step = 0
        self.env_episode = 0
        self.train_iter = 0
        self.eval_value: float | None = None
        self.eval_value_std: float | None = None
        self.best_iteration: int | None = None
        self.wandb_url: str | None = None
        self.keep("env_step", "env_episode", "train_iter")
        self.keep("eval_value", "eval_value_std", "best_iteration", "wandb_url")
        vars(self).update(fields)
