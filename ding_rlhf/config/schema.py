"""Every config key, with its default and its bounds. docs/reference/config.md explains them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from ding_rlhf.config.data_schema import Prompts
from ding_rlhf.config.env_schema import Episodes
from ding_rlhf.config.eval_schema import Evaluation
from ding_rlhf.config.log_schema import RolloutLog
from ding_rlhf.config.reward_schema import RewardParts
from ding_rlhf.config.sampler_schema import Servers
from ding_rlhf.config.schema_types import (
    Beta,
    Count,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    Text,
    TopP,
    Whole,
    as_list,
    switched,
)

GROUP_ESTIMATORS = ("group_normalized", "group_centred", "leave_one_out")


def _as_lag(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


class Adapters(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    target_modules: Annotated[list[Text] | None, BeforeValidator(as_list)] = None


class ModelOptions(Section):
    lora: Annotated[Adapters | None, BeforeValidator(switched)] = None
    gradient_checkpointing: bool = False
    token_budget: Count | None = None
    path: Literal["auto", "plain"] = "auto"
    trust_remote_code: bool = False


class ActorCritic(ModelOptions):
    actor: Text
    critic: Text | None = "shared"


class Collect(Section):
    n_prompts: Count = 32
    answers_per_question: Count = 3
    max_new_tokens: Count = 64
    min_new_tokens: Whole = 0
    temperature: Positive = 1.0
    top_p: TopP = 1.0
    top_k: Whole = 0
    repetition_penalty: Positive = 1.0
    stop_ids: Annotated[list[Whole], BeforeValidator(as_list)] = Field(default_factory=list)
    stop_strings: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)


class Optimizer(Section):
    learning_rate: NonNegative = 1e-5
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_iters: Whole = 0
    weight_decay: NonNegative = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    grad_norm: Positive | None = 1.0


class Learn(Optimizer):
    epoch_per_collect: Count = 1
    batch_size: Count | None = None
    estimator: Any = "gae"
    loss: Any = "clipped"
    aggregation: Any = "token_mean"
    clip_ratio: Positive = 0.2
    clip_ratio_high: Positive | None = None
    importance_cap: Annotated[Number, Field(ge=1)] | None = 2.0
    entropy_weight: Number = 0.0
    adv_norm: bool = True
    discount_factor: Share = 1.0
    gae_lambda: Share = 0.95
    value_weight: NonNegative = 0.5
    value_clip: Positive | None = 0.2
    critic_learning_rate: NonNegative | None = None
    critic_warmup_iters: Whole = 0
    kl_penalty_weight: NonNegative = 0.05
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    kl_in: Literal["reward", "loss"] = "reward"
    kl_target: Positive | None = None
    kl_horizon: Count = 10_000
    reward_norm: bool = False
    reward_clip: Positive | None = None
    missing_eos_penalty: NonNegative = 0.0
    overlong_penalty: NonNegative = 0.0
    overlong_buffer: Count | None = None
    dynamic_sampling_rounds: Whole = 0
    ptx_weight: NonNegative = 0.0
    ptx_batch_size: Count = 8
    ptx_max_tokens: Annotated[Count, Field(ge=2)] = 512


class Checkpointing(Section):
    freq: Whole = 10
    keep: Count = 2


class MiddlewareEdit(Section):
    use: Any = None
    args: dict[str, Any] = Field(default_factory=dict)
    replace: Text | None = None
    before: Text | None = None
    after: Text | None = None
    remove: Text | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if sum(place is not None for place in (self.replace, self.before, self.after, self.remove)) > 1:
            raise ValueError("it takes only one of `replace`, `before`, `after` and `remove`")
        if (self.use is None) == (self.remove is None):
            raise ValueError("it needs either `use` or `remove`")
        return self


class Distributed(Section):
    zero_stage: Annotated[Whole, Field(le=3)] | None = None
    offload_optimizer: bool | None = None
    offload_parameters: bool | None = None
    frozen: Literal["whole", "shard", "offload"] | None = None
    deepspeed_config: Text | dict[str, Any] | None = None
    timeout: Positive = 1800.0


class RunConfig(Section):
    """What every kind of training has."""

    exp_name: Text | None = None
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    max_iter: Count | None = None
    max_epochs: Count | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    system_prompt: str | None = None
    checkpoint: Checkpointing = Field(default_factory=Checkpointing)
    distributed: Distributed = Field(default_factory=Distributed)
    middleware: Annotated[list[MiddlewareEdit], BeforeValidator(as_list)] = Field(default_factory=list)


class RLConfig(RunConfig):
    algorithm: Text = "ppo"
    model: ActorCritic
    data: Prompts
    env: Episodes | None = None
    reward: RewardParts = Field(default=None, validate_default=True)
    collect: Collect = Field(default_factory=Collect)
    sampler: Servers | None = None
    overlap: Annotated[Whole, BeforeValidator(_as_lag)] = 0
    learn: Learn = Field(default_factory=Learn)
    eval: Evaluation = Field(default_factory=Evaluation)
    log: RolloutLog = Field(default_factory=RolloutLog)

    @field_validator("reward", mode="wrap")
    @classmethod
    def _unless_the_env_rewards(cls, given: Any, check: Any, known: ValidationInfo) -> Any:
        env = known.data.get("env") or getattr(known.data.get("data"), "train", None)
        # A faulty env section is missing here, and has a message of its own.
        if given in (None, []) and (getattr(env, "gives_rewards", False) or "env" not in known.data):
            return []
        if given is None:
            raise PydanticKnownError("missing")
        return check(given)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if (self.data.ptx is None) != (self.learn.ptx_weight == 0):
            raise ValueError("data.ptx and learn.ptx_weight go together: set both or neither")
        if self.learn.estimator == "gae" and self.model.critic is None:
            raise ValueError("GAE needs a model.critic: 'shared', or a model")
        compares = self.learn.estimator in GROUP_ESTIMATORS or self.learn.dynamic_sampling_rounds
        if compares and self.collect.answers_per_question < 2:
            raise ValueError(
                "this algorithm compares a prompt's answers: collect.answers_per_question must be 2 or more"
            )
        if self.collect.top_k == 1:
            raise ValueError(
                "collect.top_k of 1 leaves the policy no choice, so nothing would be learnt. Use eval.top_k"
            )
        if self.collect.min_new_tokens > self.collect.max_new_tokens:
            raise ValueError("collect.min_new_tokens must not pass collect.max_new_tokens")
        if (self.learn.overlong_buffer or 0) > self.collect.max_new_tokens:
            raise ValueError("learn.overlong_buffer must not pass collect.max_new_tokens")
        if self.eval.stop_value is not None and not self.eval.freq:
            raise ValueError("eval.stop_value needs evaluation, but eval.freq is 0")
        return self
