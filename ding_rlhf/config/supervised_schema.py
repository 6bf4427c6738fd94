"""The config keys of SFT, DPO and reward-model training."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ding_rlhf.config import data_schema, log_schema, schema
from ding_rlhf.config.schema_types import Count, NonNegative, Positive, Section, Text, Whole


class Base(schema.ModelOptions):
    base: Text


class Rows(data_schema.Data):
    held_out: data_schema.HeldOut = 0.0
    split_by: Literal["auto", "prompt"] = "auto"
    max_tokens: Annotated[Count, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def _one_evaluation(self) -> Self:
        if self.eval is None or not self.held_out:
            return self
        if "held_out" in self.model_fields_set:
            raise ValueError(data_schema.HELD_OUT_BESIDE_EVAL)
        vars(self)["held_out"] = 0.0  # the default gives way to data.eval
        return self


class RewardRows(Rows):
    held_out: data_schema.HeldOut = 0.1


class Learn(schema.Optimizer):
    learning_rate: NonNegative = 2e-5
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    batch_size: Count = 8


class RewardLearn(Learn):
    learning_rate: NonNegative = 5e-5
    centring_weight: NonNegative = 0.0


class DPOLearn(Learn):
    learning_rate: NonNegative = 2e-6
    beta: Positive = 0.1


class Evaluation(Section):
    freq: Whole = 200
    max_rows: Count | None = 2000
    shuffle: bool = True


class Checkpointing(schema.Checkpointing):
    freq: Whole = 200


class Log(log_schema.Log):
    every: Count = 10


class SFTConfig(schema.RunConfig):
    model: Base
    data: Rows
    learn: Learn = Field(default_factory=Learn)
    eval: Evaluation = Field(default_factory=Evaluation)
    checkpoint: Checkpointing = Field(default_factory=Checkpointing)
    log: Log = Field(default_factory=Log)

    @model_validator(mode="after")
    def _has_rows_to_evaluate(self) -> Self:
        asked = self.eval.model_dump(include={"freq", "max_rows"}, exclude_defaults=True)
        if asked and self.eval.freq and self.data.eval is None and not self.data.held_out:
            raise ValueError(f"eval.{min(asked)} has nothing to evaluate: set data.eval or data.held_out")
        return self


class RewardConfig(SFTConfig):
    data: RewardRows
    learn: RewardLearn = Field(default_factory=RewardLearn)


class DPOConfig(SFTConfig):
    learn: DPOLearn = Field(default_factory=DPOLearn)
