"""The config keys of SFT, DPO and reward-model training."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from ding_rlhf.bonus import data_schema, log_schema, schema
from ding_rlhf.bonus.schema_types import Count, NonNegative, Positive, Section, Text, Whole

HeldOut = Annotated[NonNegative, Field(lt=1)]


class Base(schema.ModelOptions):
    base: Text


class Rows(data_schema.Data):
    held_out: HeldOut = 0.0
    max_tokens: Annotated[Count, Field(ge=2)] | None = None


class RewardRows(Rows):
    held_out: HeldOut = 0.1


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


class RewardConfig(SFTConfig):
    data: RewardRows
    learn: RewardLearn = Field(default_factory=RewardLearn)


class DPOConfig(SFTConfig):
    learn: DPOLearn = Field(default_factory=DPOLearn)
