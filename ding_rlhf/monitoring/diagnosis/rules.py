"""When each sign shows. docs/reference/metrics.md gives the same rules in words.

A rule answers with the evidence if its sign shows, False if it does not, and None if these figures cannot tell.
"""

from __future__ import annotations

import math
from typing import Literal

from ding_rlhf.monitoring.diagnosis.history import Figures, History

Verdict = str | Literal[False] | None
KEYS = (  # all that the rules read
    *("reward/mean", "reward/std", "reward/min", "reward/max", "reward/unscored", "reward/flat_groups"),
    *("reward/length_correlation", "length/mean", "length/truncated", "answers/repetition", "kl/mean", "kl/target"),
    *("policy/entropy", "policy/sampler_gap", "value/explained_variance", "data/cut", "data/rows", "tokens/prompt"),
    *("data/skipped", "env/tool_calls", "env/tool_faults"),
)


def truncation(now: Figures, past: History) -> Verdict:
    if (share := now.get("length/truncated")) is None:
        return None
    start = past.start("length/truncated")
    if share >= start + 0.5:
        return f"{share:.0%} of the answers were cut off at max_new_tokens, up from {start:.0%} at the start."
    return share >= 0.9 and f"{share:.0%} of the answers were cut off at max_new_tokens."


def flat_reward(now: Figures, past: History) -> Verdict:
    if "reward/mean" not in now:
        return None
    if (now.get("reward/std") != 0 and now.get("reward/flat_groups") != 1) or past.has_been_learned(now):
        return False
    return (
        f"The answers to each prompt got the same reward ({now['reward/mean']:.3g} on average), so there is nothing "
        "to learn from."
    )


def unscored(now: Figures, past: History) -> Verdict:
    count = 0 if "reward/mean" in now else now.get("reward/unscored", 0)
    return count > 0 and f"The reward was None for every answer, {count:.0f} in an iteration, so nothing was trained."


def overlong(now: Figures, past: History) -> Verdict:
    if "tokens/prompt" not in now:  # a supervised stage, which has no prompts and other settings
        return None
    cut, skipped = now.get("data/cut", 0), now.get("data/skipped", 0)
    read = now.get("data/rows", 0) + skipped
    return cut + skipped > read / 2 and (
        f"To fit their limit, most prompts were cut or skipped: {cut:.0f} and {skipped:.0f} of {read:.0f}."
    )


def sampler_gap(now: Figures, past: History) -> Verdict:
    if (gap := now.get("policy/sampler_gap")) is None:
        return None
    return gap > 0.2 and f"The sampler's log-probs were far from the learner's: {gap:.2g} nats a token."


def tool_faults(now: Figures, past: History) -> Verdict:
    faults, calls = now.get("env/tool_faults", 0), now.get("env/tool_calls", 0)
    return faults > 0.9 * calls and f"{faults:.0f} of {calls:.0f} tool calls failed."


def no_tool_use(now: Figures, past: History) -> Verdict:
    return now.get("env/tool_calls") == 0 and "The model called no tool."


def kl_runaway(now: Figures, past: History) -> Verdict:
    if (kl := now.get("kl/mean")) is None:
        return None
    if target := now.get("kl/target"):
        return kl > 3 * target and f"KL from the reference is {kl:.3g} nats an answer, against a target of {target:g}."
    per_token = kl / max(now.get("length/mean", 1), 1)
    has_run = kl > 20 and per_token > 0.25
    return has_run and f"KL from the reference has reached {kl:.3g} nats an answer, or {per_token:.2g} a token."


def entropy_collapse(now: Figures, past: History) -> Verdict:
    if (entropy := now.get("policy/entropy")) is None:
        return None
    start = past.start("policy/entropy")
    has_collapsed = entropy < start / 10 and not past.is_solved(now)
    return has_collapsed and f"Entropy fell from {start:.3g} to {entropy:.2g} nats a token, so little is explored."


def length_reward(now: Figures, past: History) -> Verdict:
    # Once all answers have the rewarded length, there is no correlation left to see.
    if (correlation := now.get("reward/length_correlation")) is None or "length/mean" not in now:
        return None
    return abs(correlation) >= 0.85 and (
        f"{'Longer' if correlation > 0 else 'Shorter'} answers score higher, with a correlation of {correlation:.2f}. "
        f"The mean length went from {past.start('length/mean'):.1f} to {now['length/mean']:.1f} tokens."
    )


def repetition(now: Figures, past: History) -> Verdict:
    if (share := now.get("answers/repetition")) is None:
        return None
    start = past.start("answers/repetition")
    repeats = share >= 0.6 or share >= start + 0.3
    return repeats and f"{share:.0%} of the answers' text repeats what came just before; at the start, {start:.0%} did."


def weak_critic(now: Figures, past: History) -> Verdict:
    if (explained := now.get("value/explained_variance")) is None or now.get("reward/std") == 0:
        return None
    # A critic that chases a fast-rising reward hovers about 0, or a little under. One that is not learning sits on 0.
    has_risen = now.get("reward/mean", -math.inf) > past.start("reward/mean") + now.get("reward/std", 0) / 2
    is_chasing = has_risen and 0.005 < abs(explained) < 1
    is_weak = explained < 0.02 and not is_chasing and not past.is_solved(now)
    return is_weak and f"The critic's explained variance is {explained:.2f}, where a constant gets 0 and the best is 1."


def flat_groups(now: Figures, past: History) -> Verdict:
    if (share := now.get("reward/flat_groups")) is None or share == 1:  # all of them is `flat_reward`
        return None
    is_flat = share >= 0.9 and not past.has_been_learned(now)
    return is_flat and f"For {share:.0%} of the prompts all answers scored alike, so only the rest teach anything."
