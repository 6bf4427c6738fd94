"""The stages that learn from fixed data: SFT, a reward model, and DPO."""

from __future__ import annotations

import functools
import logging
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from ding_rlhf.bonus.agent import Agent, TrainingReturn
from ding_rlhf.bonus.publishing import loggers
from ding_rlhf.bonus.step_names import supervised_step_names
from ding_rlhf.config.layers import load_layer, merge
from ding_rlhf.config.presets import apply_lora_rate
from ding_rlhf.config.schema import DPOConfig, RewardConfig, SFTConfig
from ding_rlhf.config.validation import validate
from ding_rlhf.data import ChatFormat, DemonstrationSet, PreferenceSet, split_by_prompt
from ding_rlhf.data.chat.overlong import keep_filter, refuse_if_none_fits
from ding_rlhf.data.chat.training_ids import demonstration_fits, exchanges_fit, preference_fits
from ding_rlhf.data.layouts.row_set import RowSet, check_text_options_apply
from ding_rlhf.errors import blaming
from ding_rlhf.framework import Middleware
from ding_rlhf.run.resume import resolve_run_config

if TYPE_CHECKING:
    import torch

    from ding_rlhf.policy.supervised import SupervisedLoss
    from ding_rlhf.preflight.memory import Job

log = logging.getLogger(__name__)


class SupervisedAgent(Agent):
    """`cfg` is a dict or a config file. With no length given, training makes one pass over the data."""

    part_names = ("policy", "loss", "cfg", "folder")
    schema: ClassVar[type[SFTConfig]]
    _rows: ClassVar[Any] = PreferenceSet
    _auto_class: ClassVar[str] = "AutoModelForCausalLM"
    _fits: ClassVar[Callable[[ChatFormat, Any, int], bool]]  # whether a row is within so many tokens
    _needs_reference = False

    def __init__(
        self,
        cfg: Any,
        *,
        seed: int | None = None,
        exp_name: str | os.PathLike[str] | None = None,
        resume: bool = False,
        allow_changes: bool = False,
    ) -> None:
        arguments = {key: value for key, value in (("seed", seed), ("exp_name", exp_name)) if value is not None}

        def check(settings: dict[str, Any]) -> SFTConfig:
            return validate(apply_lora_rate(settings, self.schema), self.schema)

        checked = resolve_run_config(
            merge(load_layer(cfg, self.schema), arguments), check, self.stage, resume, allow_changes
        )
        super().__init__(checked, self.stage, resume, checked.learn.batch_size, allow_changes=allow_changes)
        data, self.eval_rows = checked.data, None
        reading = {"encoding": data.encoding, "quoting": data.quoting}
        with blaming("data.train"):
            self._all_rows = self.train_rows = self._rows(data.train, data.layout, **reading)
            if data.held_out:
                split = split_by_prompt(self._all_rows, data.held_out, checked.seed, data.split_by)
                self.train_rows, self.eval_rows = split
                log.info(
                    "%d rows are held out, by prompt, and %d trained on.", len(self.eval_rows), len(self.train_rows)
                )
        if data.eval is not None:
            with blaming("data.eval"):
                self.eval_rows = self._rows(data.eval, data.layout, held_out=True, **reading)
        check_text_options_apply(self._data_sets().values())

    @property
    def step_names(self) -> list[str]:  # type: ignore[override]
        return supervised_step_names(self.cfg)

    def _data_sets(self) -> dict[str, RowSet[Any]]:
        sets = {"data.train": self._all_rows}
        if self.cfg.data.eval is not None:
            sets["data.eval"] = self.eval_rows
        return sets

    def train(self) -> TrainingReturn:
        epoch = math.ceil(len(self.train_rows) / self.cfg.learn.batch_size)
        return self._run(self._iterations(epoch, 1, default=epoch))

    def _built_in_middleware(self) -> Iterator[Middleware]:
        from ding_rlhf import middleware as mw

        cfg, data, learn = self.cfg, self.cfg.data, self.cfg.learn
        yield mw.epoch_timer()
        yield mw.example_fetcher(self.loss, self.train_rows, learn.batch_size, data.shuffle, data.overlong, cfg.seed)
        yield mw.supervised_trainer(self.loss, learn.lr_schedule, learn.warmup_iters)
        if self.eval_rows is not None:
            yield mw.supervised_evaluator(
                self.loss,
                self.eval_rows,
                cfg.eval.freq,
                cfg.eval.max_rows,
                data.overlong,
                cfg.eval.shuffle,
                check_overlap=data.eval is not None,
            )
        yield mw.metrics_logger(self.folder)
        yield mw.eval_logger(self.folder)
        yield from loggers(self)
        yield mw.progress_bar(cfg.log.every)
        yield mw.CkptSaver(self.policy, self.folder, cfg.checkpoint.freq, cfg.checkpoint.keep, self.resume)

    @functools.cached_property
    def loss(self) -> SupervisedLoss:
        from ding_rlhf.distributed.randomness import seed_everything

        self._ranks()
        seed_everything(self.cfg.seed)
        return self._build(self.cfg.learn.model_dump(include={"learning_rate", "weight_decay", "betas", "grad_norm"}))

    @property
    def policy(self) -> Any:  # type: ignore[override]
        return self.loss.learner

    @abstractmethod
    def _build(self, optimizer: dict[str, Any]) -> SupervisedLoss: ...

    def _language_policy(self, optimizer: dict[str, Any]) -> Any:
        from ding_rlhf.model import LanguageVAC
        from ding_rlhf.policy import LanguagePolicy

        model = LanguageVAC(self.cfg.model.base, None, **self._model_options())
        return LanguagePolicy(model, reference=self._needs_reference, check_sampler=False, **optimizer)

    def _check_models(self) -> None:
        import transformers

        from ding_rlhf.bonus import model_checks
        from ding_rlhf.bonus.policy import CHAT_KEYS
        from ding_rlhf.model.loading import ModelSource, context_length

        cfg = self.cfg
        with blaming("model.base"):
            source = ModelSource(cfg.model.base, cfg.model.trust_remote_code)
            tokenizer = source.tokenizer()
            source.check_weight_files()
            skeleton = source.skeleton(getattr(transformers, self._auto_class))
            model_checks.check_model_options(cfg.model.base, skeleton, cfg.model)
        chat = ChatFormat(tokenizer, **{key: self._options[key] for key in CHAT_KEYS})
        self._check_room(chat, context_length(source.config))
        if not model_checks.is_under_way(self):
            model_checks.refuse_unused_lora_settings(cfg.model.base, skeleton, cfg.model.lora)
            model_checks.refuse_unused_template_settings(cfg, chat, self._all_rows)

    def _check_room(self, chat: ChatFormat, context: int) -> None:
        """Refuse rows that would all be skipped as overlong."""
        from ding_rlhf.middleware.supervised import MORE_ROOM

        data = self.cfg.data
        limit = min(context, data.max_tokens or context)
        is_kept = keep_filter(data.overlong, lambda row: type(self)._fits(chat, row, limit))
        refuse_if_none_fits(self.train_rows, is_kept, limit, MORE_ROOM)
        if self.eval_rows is not None and self.cfg.eval.freq:
            with blaming("The rows for evaluation"):
                refuse_if_none_fits(self.eval_rows, is_kept, limit, MORE_ROOM)

    def _job(self, dtype: torch.dtype, token_budget: int) -> Job:
        from ding_rlhf.model.shape import Shape
        from ding_rlhf.preflight.memory import Job

        shape, model = Shape.read(self.cfg.model.base, self.cfg.model, self._auto_class), self.cfg.model
        frozen = (shape,) * (self._needs_reference and not shape.lora_parameters)
        return Job((shape,), frozen, dtype, token_budget, model.gradient_checkpointing, sampled_tokens=0)


class SFT(SupervisedAgent):
    """Fine-tunes `model.base` on demonstrations."""

    schema, stage, _rows = SFTConfig, "sft", DemonstrationSet
    _fits = demonstration_fits

    def _build(self, optimizer: dict[str, Any]) -> SupervisedLoss:
        from ding_rlhf.policy import SFTLoss

        return SFTLoss(self._language_policy(optimizer), self.cfg.data.max_tokens)


class DPO(SupervisedAgent):
    """Tunes `model.base` on preferences, with no reward model."""

    schema, stage, _needs_reference = DPOConfig, "dpo", True
    _fits = preference_fits

    def _build(self, optimizer: dict[str, Any]) -> SupervisedLoss:
        from ding_rlhf.policy import DPOLoss

        return DPOLoss(self._language_policy(optimizer), self.cfg.data.max_tokens, self.cfg.learn.beta)


class RewardTrainer(SupervisedAgent):
    """Trains a reward model from `model.base` on preferences."""

    schema, stage, _auto_class = RewardConfig, "reward", "AutoModelForSequenceClassification"
    _fits = exchanges_fit

    def _build(self, optimizer: dict[str, Any]) -> SupervisedLoss:
        from ding_rlhf.model import LanguageScorer
        from ding_rlhf.policy import RewardLearner, RewardLoss

        model = LanguageScorer(self.cfg.model.base, **self._model_options())
        for row in self.train_rows.take([0]):
            if not model.chat.is_plain(row.prompt):
                model.chat.adopt_template()
        return RewardLoss(RewardLearner(model, **optimizer), self.cfg.data.max_tokens, self.cfg.learn.centring_weight)
