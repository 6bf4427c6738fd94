"""A model with its optimizer: micro-batches, steps, and the tensors that a checkpoint keeps."""

from __future__ import annotations

import hashlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ding_rlhf.distributed import ranks, shards
from ding_rlhf.distributed.engine import SLOTS, AdamW, Engine, ReplicatedEngine
from ding_rlhf.errors import InputError, RunError
from ding_rlhf.model.lora import is_trained_adapter
from ding_rlhf.model.pairs import Groups, Pair
from ding_rlhf.model.saving import write_trained
from ding_rlhf.model.work import phase
from ding_rlhf.policy.micro_batches import MicroBatches

log = logging.getLogger(__name__)
MAX_SKIPPED_STEPS = 8  # in a row


def _engine(model: Any, group_of: Callable[[str], str], adam: AdamW) -> Engine:
    if not model.sharding.zero_stage:
        if ranks.world_size() > 1:
            log.info("Training on %d ranks, each with a whole copy (DDP).", ranks.world_size())
        return ReplicatedEngine(model, group_of, model.compute_dtype, adam)
    from ding_rlhf.distributed.zero import ZeroEngine

    log.info("Training on %d ranks, with DeepSpeed ZeRO-%d.", ranks.world_size(), model.sharding.zero_stage)
    return ZeroEngine(model, group_of, model.compute_dtype, adam, model.sharding)


class Learner(ABC):
    """`rates` gives the learning rate of each group of parameters."""

    per_token = True  # whether the model gives an output for each answer token, or one for each pair
    exported: str  # the place in `model` of the network that is exported

    def __init__(self, model: nn.Module, rates: Mapping[str, float], adam: AdamW) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no trainable weights: every parameter has requires_grad=False.")
        self.model: Any = model
        self.rates = dict(rates)
        network: Any = model.get_submodule(self.exported)
        ranks.copy_from_main(model)
        self._keep_start()
        self._start = fingerprint(network)
        self.engine = _engine(model, self._group_of, adam)
        self._micro_batches = MicroBatches(model, self.engine, self.per_token)
        self.skipped_in_a_row = 0

    def _keep_start(self) -> None:  # noqa: B027 - only a policy has a reference
        """Copy what must stay as it is now. The ranks' weights are equal, and not yet cast or sharded."""

    def _group_of(self, name: str) -> str:
        return name.partition(".")[0]

    def infer(self, pairs: Sequence[Pair], outputs: Callable[[list[Pair]], Tensor]) -> list[Tensor]:
        """Each pair's outputs, where `outputs` gives those of one micro-batch."""
        return self._micro_batches.infer(pairs, lambda rows: outputs([pairs[row] for row in rows]))

    def accumulate(
        self,
        pairs: Sequence[Pair],
        loss: Callable[[list[int]], tuple[Tensor, Tensor]],
        last: bool = True,
        together: Groups | None = None,
    ) -> list[Tensor]:
        """Add the gradient of the whole loss, and return each pair's outputs. `last` is False if more will follow.

        `loss(rows)` gives those pairs' share of it, and their outputs. The share must not depend on other pairs; those
        in one list of `together` always come in one call, in order.
        """
        with phase("learning") as learning:
            learning.tokens += last * sum(len(pair.answer) for pair in pairs) / ranks.world_size()
            return self._micro_batches.accumulate(pairs, loss, last, together)

    def step(self, factors: Mapping[str, float] | None = None) -> float:
        """Update, with each group's rate times its factor. Returns the gradient's norm before clipping."""
        rates = {group: rate * (factors or {}).get(group, 1.0) for group, rate in self.rates.items()}
        with phase("learning"):
            norm = self.engine.step(rates)
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_STEPS:
            raise RunError(
                f"The gradient was not finite in {self.skipped_in_a_row} steps in a row. Those steps were skipped. "
                "Check the advantages and the loss, or lower the learning rate. If the weights have diverged, resume "
                "from before those steps: move the later checkpoints out of ckpt/."
            )
        if self.skipped_in_a_row:
            log.warning("The gradient is not finite, so this step is skipped.")
        return norm

    def weights(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """The model's state under `prefix`, with trained weights in fp32. A tied weight comes once.

        Under LoRA the frozen weights are left out: they are still in the base model's files.
        """
        trained, seen = set(self.engine.names), set()
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            is_in_base = self.model.lora and isinstance(tensor, nn.Parameter) and name not in trained
            if id(tensor) not in seen and name.startswith(prefix) and not is_in_base:
                yield name, self._trained_weight(name) if name in trained else shards.full_tensor(tensor)
            seen.add(id(tensor))

    def _trained_weight(self, name: str) -> Tensor:
        weight = self.engine.read(name, "weight")
        if not weight.isfinite().all():
            raise RunError(
                f"The weight {name} is no longer finite, so it is not saved over good ones. Lower the learning rate, "
                "and resume."
            )
        return weight

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Weights and optimizer state by name, so that they load under any engine and number of ranks."""
        for name, weight in self.weights():
            yield f"weight/{name}", weight
        for name in self.engine.names:
            for slot in SLOTS[1:]:
                yield f"{slot}/{name}", self.engine.read(name, slot)

    @property
    def _is_without_critic(self) -> bool:
        return getattr(self.model, "critic", None) is None

    @torch.no_grad()
    def load_tensors(self, shapes: Mapping[str, Sequence[int]], tensors: Iterable[tuple[str, Tensor]]) -> None:
        """`shapes` describes `tensors`, so that a checkpoint of another model is refused before anything changes."""
        state, trained = self.model.state_dict(keep_vars=True), set(self.engine.names)
        if self._is_without_critic and any("/critic." in key for key in shapes):
            log.info("The checkpoint's critic is left out, since no step of this run asks for values.")
            shapes = {key: shape for key, shape in shapes.items() if "/critic." not in key}
            tensors = ((key, tensor) for key, tensor in tensors if key in shapes)
        for key in [*shapes, *(f"{slot}/{name}" for name in self.engine.names for slot in SLOTS)]:
            slot, _, name = key.partition("/")
            fits = key in shapes and name in state and tuple(shapes[key]) == shards.full_shape(state[name])
            if not fits or (slot != "weight" and name not in trained):
                raise InputError(f"The checkpoint is of another model: it differs at {name}.")
        for key, tensor in tensors:
            slot, _, name = key.partition("/")
            if name in trained:
                self.engine.write(name, SLOTS[SLOTS.index(slot)], tensor)
            else:
                shards.assign(state[name], tensor)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps beside the tensors."""
        counts = {"steps": self.engine.steps, "skipped_in_a_row": self.skipped_in_a_row}
        return {**counts, "start": self._start, "template": self.model.chat.template}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["start"] != self._start:
            raise InputError(
                f"The weights of '{self.model.get_submodule(self.exported).name}' are not those that this run started "
                "from. Put the original model back to resume, or start a new run."
            )
        self.engine.steps, self.skipped_in_a_row = state["steps"], state.get("skipped_in_a_row", 0)
        self.model.chat.template = self.model.chat.template or state["template"]  # the default, if that came into use

    @abstractmethod
    def describe(self, folder: Path) -> None:
        """Write all of a model folder but its weights."""

    def export(self, folder: str | Path, describe: Callable[[Path], None] | None = None) -> None:
        """Write a plain Hugging Face folder, replacing any that is there.

        `describe` writes every file but the weights. It defaults to `self.describe`; `CkptSaver` adds a model card.
        """
        prefix, stock = f"{self.exported}.hf.", self.model.get_submodule(self.exported).hf
        weights = {name.removeprefix(prefix): weight.cpu() for name, weight in self.weights(prefix) if ranks.is_main()}
        describe, is_trusted = describe or self.describe, self.model.trust_remote_code
        ranks.on_main(lambda: write_trained(stock, weights, describe, Path(folder), is_trusted))


def fingerprint(model: nn.Module) -> str:
    """From a sample of each starting weight, rounded to bf16 so that it is the same in either precision."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if not is_trained_adapter(name) and name not in getattr(model, "new_weights", ()):
            sample = weight.detach().flatten()[:: max(weight.numel() // 256, 1)]
            digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()
