"""best/: the model that has scored highest, and its score on the scale that holds now."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ding_rlhf.distributed import ranks
from ding_rlhf.distributed.randomness import preserve_random_state
from ding_rlhf.errors import InputError
from ding_rlhf.framework import Context, Task
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.saving import ADAPTER, auto_class_of
from ding_rlhf.policy.learner import Learner
from ding_rlhf.run.checkpoint import Checkpoint
from ding_rlhf.run.evaluation import UNTRAINED, Selection

log = logging.getLogger(__name__)
Score = Callable[[], float | None]  # evaluates the weights that the policy holds


class BestModel:
    """`scale` names the reward and the evaluation in force. Scores from two scales are never compared."""

    def __init__(self, policy: Learner, folder: Path, describe: Callable[[Path], None]) -> None:
        self._policy, self._folder, self._describe = policy, folder, describe
        self.scale = ""
        self.selection: Selection | None = None  # what the run knows of the folder; a checkpoint keeps it

    def keep_if_best(self, ctx: Context) -> None:
        if getattr(ctx, "best_iteration", None) == ctx.iteration:
            self._policy.export(self._folder, self._describe)
            self._note(ctx.iteration, getattr(ctx, "eval_value", None))

    def _note(self, iteration: int | None, value: float | None) -> None:
        self.selection = Selection(iteration, None if value is None else float(value), self.scale)
        if ranks.is_main():
            self.selection.write(self._folder)

    def say_if_untrained(self, ctx: Context) -> None:
        if self.selection and self.selection.iteration == 0 and ctx.total_step and ranks.is_main():
            log.info("%s %s", self._folder, UNTRAINED)

    def score_again_if_stale(self, task: Task, checkpoint: Checkpoint) -> None:
        """At a resume from `checkpoint`, where the scale has changed or the folder is not the one that it knew.

        The evaluator listens to "rescore". It calls what it is given with a `Score`, and gets the score to beat.
        """
        exists, found = ranks.on_main(lambda: (self._folder.exists(), Selection.read(self._folder)))
        known = found or self.selection
        latest_competes = not exists or known is None or known.scale != self.scale
        if not latest_competes and found == self.selection:
            return

        def choose(score: Score) -> float:
            value = None
            if exists:
                with preserve_random_state(), self._in_policy(checkpoint):
                    value = score()
            with preserve_random_state():
                latest = score() if latest_competes else None
            return self._settle(task.ctx, known, value, latest)

        task.emit("rescore", task.ctx, choose)

    def _settle(self, ctx: Context, known: Selection | None, value: float | None, latest: float | None) -> float:
        if latest is not None and (value is None or latest > value):
            beaten = "" if value is None else f", against {value:.4g} for the model that was there"
            log.info("best/ is now the model of iteration %d: it scores %.4g%s.", ctx.iteration, latest, beaten)
            self._policy.export(self._folder, self._describe)
            ctx.best_iteration = ctx.iteration
            self._note(ctx.iteration, latest)
            return latest
        if value is None:
            return -math.inf
        rival = "" if latest is None else f", against {latest:.4g} for the latest weights"
        log.info("best/ is scored again, and stays: it scores %.4g%s.", value, rival)
        iteration = known.iteration if known else getattr(ctx, "best_iteration", None)
        self._note(iteration, value)
        # After a kill it may come from beyond the checkpoint. An equal score then lets the run take it again.
        is_ahead = iteration is None or iteration > ctx.iteration or latest is None
        return math.nextafter(value, -math.inf) if is_ahead else value

    @contextlib.contextmanager
    def _in_policy(self, checkpoint: Checkpoint) -> Iterator[None]:
        """The policy holds this model's weights, and then the checkpoint's again. The optimizer is not touched."""
        engine, prefix = self._policy.engine, f"{self._policy.exported}.hf."
        names = {name for name in engine.names if name.startswith(prefix)}
        weights = self._read_weights()
        try:
            with torch.no_grad():
                for name in sorted(names):
                    engine.write(name, "weight", self._weight(weights, name.removeprefix(prefix)))
            del weights
            yield
        finally:
            with torch.no_grad():
                for key, tensor in checkpoint.tensors(f"weight/{prefix}"):
                    if (name := key.removeprefix("weight/")) in names:
                        engine.write(name, "weight", tensor)

    def _read_weights(self) -> dict[str, Tensor]:
        """Under LoRA, the adapter: the merged weights beside it would count the base twice."""
        if self._policy.model.lora:
            saved = load_file(self._folder / ADAPTER / "adapter_model.safetensors")
            return {name.removeprefix("base_model.model."): weight for name, weight in saved.items()}
        source = ModelSource(self._folder, self._policy.model.trust_remote_code)
        model = source.load(auto_class_of(source.config.architectures[0]), torch.float32, torch.device("cpu"))
        return dict(model.state_dict())

    def _weight(self, weights: dict[str, Tensor], name: str) -> Tensor:
        saved_as = name.replace(".default.", ".") if self._policy.model.lora else name  # peft drops the adapter's name
        if saved_as not in weights:
            raise InputError(f"{self._folder} is not this run's model: it has no {saved_as}. Move it away to resume.")
        return weights[saved_as]
