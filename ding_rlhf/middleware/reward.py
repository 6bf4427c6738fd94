from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.errors import InputError, ResourceError, RunError
from ding_rlhf.framework import Middleware, OnlineRLContext, declare
from ding_rlhf.monitoring import symptoms
from ding_rlhf.reward_model import WeightedReward, as_reward
from ding_rlhf.reward_model.base import SERVER_FAULTS
from ding_rlhf.rl_utils import RunningMoments

_CEILING = "score_ceiling"  # the note on an answer that overran: the most that it may be given
_UNSCORED_BATCHES = 3  # in a row, before a run stops
_FAILED_ANSWERS = 8  # fewer may all fail by chance
_MISSED_PROMPTS = 20  # that should have had a score at the run's rate so far. By chance, once in e**20 times


class EnvReward(WeightedReward):
    """The reward of a run that has only its env's: a sum of no parts, to which `add_scores` adds the steps."""

    def __init__(self) -> None:
        self.parts = {}


def reward_estimator(
    reward: Any, normalize: bool = False, clip: float | None = None, missing_eos_penalty: float = 0.0
) -> Middleware:
    """Scores each answer, and puts the score on its last token. `reward` is a reward, a function, or a list of those.

    An env's step rewards count toward the score, and stay on their own turns. With those, `reward` may be None.

    `batch.scores` stay as given. The rewards lose `missing_eos_penalty` where the length limit cut any turn, are then
    normalised by the mean and spread of the whole run so far, and are then clipped to plus or minus `clip`.

    A run whose answers get no scores is stopped, with the reason.
    """
    reward, state = EnvReward() if reward is None else as_reward(reward), dataclasses.asdict(RunningMoments())
    unscored_watch = _UnscoredWatch()
    shaping = {"missing_eos_penalty": missing_eos_penalty, "reward_norm": normalize, "reward_clip": clip is not None}

    @declare(
        reads=["train_data"],
        writes=["train_data.scores", "train_data.rewards"],
        name="reward_estimator",
        state=state,
        on={"made_of": lambda parts: parts.update({"the reward": reward}), "finish": unscored_watch.at_end},
    )
    def step(ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        ctx.metrics |= add_scores(batch, reward, is_eval=False)
        unscored_watch.after_scoring(ctx)
        if (unscored := batch.scores.isnan()).any():  # left out, not counted as 0, which would move the baseline
            ctx.left_out_data, ctx.train_data = batch.select(unscored), batch.select(~unscored)
            batch = ctx.train_data
        batch.given_scores = batch.scores.clone()
        scores = batch.scores - missing_eos_penalty * _is_cut_off(batch)
        steps = torch.zeros(batch.mask.shape) if batch.step_rewards is None else batch.step_rewards
        if normalize:
            moments = RunningMoments(**state)
            moments.update(scores)
            state.update(dataclasses.asdict(moments))
            scores, steps = moments.normalize(scores), moments.normalize(steps) - moments.normalize(steps * 0)
            steps = steps * bool(moments.squared_error)  # with no spread yet, they would be divided by 0
        total = scores if clip is None else scores.clamp(-clip, clip)
        batch.rewards = steps + batch.on_last_token(total - steps.sum(1))
        for setting, is_on in shaping.items():
            if is_on:
                batch.note_shaping(setting)

    return step


def _is_cut_off(batch: EpisodeBatch) -> torch.Tensor:
    """[answers]: whether the length limit cut the answer, or any of its turns."""
    is_cut = torch.tensor([reason == "length" for reason in batch.finish_reasons], dtype=torch.bool)
    return is_cut | (batch.env_counts["cut_turns"] > 0) if "cut_turns" in batch.env_counts else is_cut


class _UnscoredWatch:
    """Stops a run whose batches get no score at all. A resume starts its count afresh."""

    def __init__(self) -> None:
        self._prompts = self._scored_prompts = 0  # in the batches that had any score
        self._streak = self._streak_prompts = 0  # the batches since then, and their prompts
        self._error: RunError | None = None  # why the latest batch had none

    def after_scoring(self, ctx: OnlineRLContext) -> None:
        batch = ctx.train_data
        if not len(batch):
            return
        prompts, scored = len(batch.group_ids.unique()), len(batch.group_ids[~batch.scores.isnan()].unique())
        if scored:
            self._prompts += prompts + self._streak_prompts
            self._scored_prompts += scored
            self._streak, self._streak_prompts, self._error = 0, 0, None
            return
        self._streak += 1
        self._streak_prompts += prompts
        batches = "the run's batch" if self._streak == 1 else f"{self._streak} batches in a row"
        self._error = no_score_error(batch, batches)
        # A function that applies to few rows misses whole batches by chance. A failure is no such chance.
        missed = self._streak_prompts * (self._scored_prompts + 1) / (self._prompts + 1)
        if self._streak >= _UNSCORED_BATCHES and (missed >= _MISSED_PROMPTS or _first_failure(batch)):
            raise self._error
        if ctx.is_last or ctx.iteration == ctx.last_iteration:  # now, so that a resume has an iteration left
            self.at_end(ctx)

    def at_end(self, ctx: OnlineRLContext) -> None:
        if self._error is not None and not self._scored_prompts and not ctx.train_iter:
            raise self._error


def no_score_error(batch: EpisodeBatch, where: str) -> RunError:
    """The error that says why no answer of `batch` has a score."""
    if (found := _first_failure(batch)) is None:
        parts = ", ".join(f"'{name}'" for name in batch.score_parts if "/" not in name) or "the env's"
        return InputError(
            f"No answer in {where} has a score: the reward ({parts}) was None for every answer, such as that to "
            f"{batch.origins[0]}. None means that a reward does not apply; give a wrong answer a number."
        )
    part, origin, cause, kind = found
    message = f"No answer in {where} has a score: '{part}' failed, first on {origin}: {cause}."
    return ResourceError(message) if kind in SERVER_FAULTS else InputError(message)


def _first_failure(batch: EpisodeBatch) -> tuple[str, str, str, str] | None:
    """The part, the row, the cause and the kind."""
    for origin, notes in zip(batch.origins, batch.score_notes or (), strict=False):
        for name, kind in notes.items():
            part, _, key = name.rpartition("/")
            if key == "failure_kind" and f"{part}/failure" in notes:
                return part, origin, str(notes[f"{part}/failure"]), str(kind)
    return None


def add_scores(batch: EpisodeBatch, reward: WeightedReward, is_eval: bool) -> dict[str, float]:
    """Sets `scores`, NaN where no part applies or one has failed, and `score_parts`. Returns their metrics."""
    figures = [{} if found is None else found for found in reward.score(batch, is_eval)]
    batch.score_notes = [_notes(found) for found in figures]
    names = dict.fromkeys(["score", *reward.parts, *(name for found in figures for name in found)])
    batch.score_parts = {name: torch.tensor([found.get(name, math.nan) for found in figures]) for name in names}
    scores = batch.score_parts.pop("score")
    of_env = torch.zeros(len(batch))
    if batch.env_scores is not None and not batch.env_scores.isnan().all():
        batch.score_parts["env_steps"], of_env = batch.env_scores, batch.env_scores.nan_to_num()
        has_own = torch.tensor(["score" in found for found in figures])  # a failed judge's NaN must stay
        scores = torch.where(has_own, scores + of_env, batch.env_scores)
    for place, (found, notes) in enumerate(zip(figures, batch.score_notes, strict=True)):
        if (ceiling := getattr(found, "ceiling", None)) is not None:
            notes[_CEILING] = ceiling + float(of_env[place])
        if batch.finish_reasons[place] == "timeout":  # by hanging its env, it has escaped the later steps' penalties
            notes.setdefault(_CEILING, float(scores[place].nan_to_num()))
            notes |= {"env/failure": "a step took longer than env.timeout", "env/failure_kind": "timeout"}
    batch.scores = scores
    _give_worst_scores(batch)
    return score_metrics(batch)


def _give_worst_scores(batch: EpisodeBatch) -> None:
    """Score each answer that overran with the lowest of: 0, the batch's other scores, and its own ceiling.

    Left out, it would cost the policy nothing, and flatter an evaluation. Without the 0, it would pass for right
    where all the others are right. If no other answer has a score, there is no scale, and it stays unscored.
    """
    assert batch.scores is not None
    assert batch.score_notes is not None
    ceilings = torch.tensor([float(notes.get(_CEILING, math.nan)) for notes in batch.score_notes])
    has_overrun = ~ceilings.isnan()
    others = batch.scores[~has_overrun & ~batch.scores.isnan()]
    worst = others.min().clamp(max=0) if len(others) else torch.tensor(math.nan)
    batch.scores = torch.where(has_overrun, torch.minimum(ceilings, worst), batch.scores)


def finish_evaluation(batch: EpisodeBatch) -> None:
    """For a batch that was scored in parts: take the worst score from all of it, and refuse it if it has no score."""
    if batch.score_notes is not None:
        _give_worst_scores(batch)
    assert batch.scores is not None
    if len(batch) and batch.scores.isnan().all():
        raise no_score_error(batch, "the evaluation")


def check_first_evaluation(batch: EpisodeBatch) -> None:
    """Refuse to train if the evaluation's reward has failed on every answer: no best model could be chosen."""
    assert batch.scores is not None
    if len(batch) >= _FAILED_ANSWERS and batch.scores.isnan().all() and _first_failure(batch):
        raise no_score_error(batch, "the first evaluation")


def _notes(figures: Mapping[str, float]) -> dict[str, str | float]:
    """The reward's text, and any figure too large for fp32 to keep its last digit, such as an id."""
    large = {name: value for name, value in figures.items() if name != "score" and 2**24 < abs(value) < math.inf}
    return {**getattr(figures, "notes", {}), **large}


def score_metrics(batch: EpisodeBatch) -> dict[str, float]:
    assert batch.scores is not None
    is_scored = ~batch.scores.isnan()
    given, groups = batch.scores[is_scored].double(), batch.group_ids[is_scored]
    metrics: dict[str, float] = {"reward/unscored": len(batch) - len(given)}
    if batch.score_notes and (overruns := sum(_CEILING in notes for notes in batch.score_notes)):
        metrics["reward/overruns"] = overruns
    if len(given):
        spread = (given - given[0]).std(correction=0)
        summary = {"mean": given.mean(), "std": spread, "min": given.min(), "max": given.max()}
        metrics = {f"reward/{name}": float(value) for name, value in summary.items()} | metrics
        metrics |= symptoms.flat_groups(given, groups)
        metrics |= symptoms.length_correlation(given, batch.mask.sum(1)[is_scored], groups)
    summed = [name for name in batch.score_parts if "/" not in name]  # the rest are a part's further figures
    for name, part in batch.score_parts.items():
        if not part.isnan().all():
            metrics[f"reward/{name}/mean"] = float(part.double().nanmean())
            if name in summed and len(summed) > 1:  # a lone part's spread is that of the score
                metrics[f"reward/{name}/std"] = float(part[~part.isnan()].double().std(correction=0))
        if name in summed and part.isnan().any():
            metrics[f"reward/{name}/unscored"] = int(part.isnan().sum())
    return metrics
