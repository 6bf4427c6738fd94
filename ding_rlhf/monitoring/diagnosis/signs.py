"""Every sign: its name, its rule, how long it must last, and what to try."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ding_rlhf.monitoring.diagnosis import held_out, rules
from ding_rlhf.monitoring.diagnosis.history import Figures, History

WarningName = Literal[
    "unscored",
    "flat_reward",
    "sampler_gap",
    "overoptimisation",
    "kl_runaway",
    "entropy_collapse",
    "repetition",
    "length_reward",
    "flat_groups",
    "weak_critic",
    "truncation",
    "overlong",
    "tool_faults",
    "no_tool_use",
]
# What a rule reads: one iteration, the mean of a block of them, or one evaluation.
Pace = Literal["iteration", "block", "evaluation"]


@dataclass(frozen=True)
class Sign:
    title: str
    metric: str
    rule: Callable[[Figures, History], rules.Verdict]
    remedy: str
    pace: Pace = "iteration"
    lasts: int | None = None  # readings in a row; None for the monitor's patience


SIGNS: dict[WarningName, Sign] = {  # the gravest first
    "unscored": Sign(
        "No answer is scored",
        "reward/unscored",
        rules.unscored,
        "Check what reward.function returns for these rows, or the log for a judge or server that fails.",
    ),
    "flat_reward": Sign(
        "The reward tells no answers apart",
        "reward/std",
        rules.flat_reward,
        "Check the reward on a few answers (log.rollouts: true). If it is right, the prompts in data.train are too "
        "hard or too easy, or collect.temperature is too low.",
    ),
    "sampler_gap": Sign(
        "Sampler and learner disagree",
        "policy/sampler_gap",
        rules.sampler_gap,
        "With overlap, lower that or learn.learning_rate. With a server, check the precision of its weights. Otherwise "
        "try precision: fp32, or model.path: plain.",
    ),
    "overoptimisation": Sign(
        "Training reward rises while the evaluation's falls",
        "eval/reward/mean",
        held_out.overoptimisation,
        "The policy is exploiting the reward or memorising the prompts. Use the model in best/, and raise "
        "learn.kl_penalty_weight, mend the reward or add prompts to data.train.",
        "evaluation",
        lasts=2,
    ),
    "kl_runaway": Sign(
        "KL runaway",
        "kl/mean",
        rules.kl_runaway,
        "Raise learn.kl_penalty_weight, or lower learn.learning_rate. With a learn.kl_target, lower learn.kl_horizon.",
        "block",
        lasts=2,
    ),
    "entropy_collapse": Sign(
        "Entropy collapse",
        "policy/entropy",
        rules.entropy_collapse,
        "Lower learn.learning_rate, raise learn.kl_penalty_weight, or try learn.entropy_weight: 0.01.",
        "block",
        lasts=2,
    ),
    "repetition": Sign(
        "The answers repeat themselves",
        "answers/repetition",
        rules.repetition,
        "Raise learn.kl_penalty_weight, set learn.missing_eos_penalty, or add a part to the reward that punishes it.",
        "block",
        lasts=2,
    ),
    "length_reward": Sign(
        "The reward only follows length",
        "reward/length_correlation",
        rules.length_reward,
        "Add a part to the reward that offsets length, or retrain the reward model on pairs of like length. Against "
        "growth, set learn.overlong_penalty; against shrinking, collect.min_new_tokens.",
        "block",
        lasts=2,
    ),
    "flat_groups": Sign(
        "Most groups give no signal",
        "reward/flat_groups",
        rules.flat_groups,
        "Raise collect.answers_per_question or learn.dynamic_sampling_rounds, or put prompts in data.train that the "
        "model gets right some of the time.",
        "block",
        lasts=2,
    ),
    "weak_critic": Sign(
        "The critic explains nothing",
        "value/explained_variance",
        rules.weak_critic,
        "Try a learn.critic_learning_rate of 1e-3 for a value head (lower it if the figure is far below 0), set "
        "learn.reward_norm: true, or do without a critic: algorithm: grpo.",
        "block",
        lasts=6,
    ),
    "truncation": Sign(
        "Lasting truncation",
        "length/truncated",
        rules.truncation,
        "Raise collect.max_new_tokens, check collect.stop_ids, or set learn.missing_eos_penalty. If answers are meant "
        "to run to the limit, add truncation to log.ignore_warnings.",
    ),
    "overlong": Sign(
        "Overlong prompts",
        "data/cut",
        rules.overlong,
        "Raise data.max_prompt_tokens, or lower collect.max_new_tokens to leave them room.",
    ),
    "tool_faults": Sign(
        "Tool calls fail",
        "env/tool_faults",
        rules.tool_faults,
        "The metrics under env/tool_faults/ say how. Check env.parser and env.timeout.",
    ),
    "no_tool_use": Sign(
        "No tool is used",
        "env/tool_calls",
        rules.no_tool_use,
        "Check env.parser and collect.max_new_tokens, or teach it the form of a call by SFT.",
    ),
}
