from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ding_rlhf import defaults
from ding_rlhf.data.batch import EpisodeBatch, pad
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.layouts.prompts import PromptRow, PromptSet
from ding_rlhf.data.messages import Messages, Rendered, as_messages
from ding_rlhf.distributed import ranks
from ding_rlhf.envs.chat import MORE_ROOM, ChatEnv, Draw, batch_of, room_for_prompt
from ding_rlhf.envs.episodes import Episode, UserEpisode
from ding_rlhf.envs.observations import ObservationEncoder
from ding_rlhf.envs.protocol import Env
from ding_rlhf.envs.rollout import Group, Opening, Rollout, Trajectory
from ding_rlhf.errors import InputError
from ding_rlhf.generation.protocol import Sampler, SamplingParams

_MOST_UNPLAYED = 32  # prompts that may be skipped before the first episode is played


class EpisodeEnv(ChatEnv):
    """What envs of several turns share. `prompt_rules` are `ChatEnv`'s.

    The model has at most `max_turns` turns, each of up to `max_new_tokens`. Each message that it is sent is cut to
    `max_observation_tokens`. A rank lets about `concurrency` episodes run at once, in whole groups.
    """

    gives_rewards = True
    _inline_form = "{result}"

    def __init__(
        self,
        data: Any,
        *,
        max_turns: int = defaults.MAX_TURNS,
        max_observation_tokens: int = defaults.MAX_OBSERVATION_TOKENS,
        concurrency: int = defaults.ENV_CONCURRENCY,
        **prompt_rules: Any,
    ) -> None:
        if min(max_turns, max_observation_tokens, concurrency) < 1:
            raise InputError("max_turns, max_observation_tokens and concurrency must be 1 or more.")
        super().__init__(data, **prompt_rules)
        self.max_turns, self._max_observation, self.concurrency = max_turns, max_observation_tokens, concurrency
        self._playing: set[Rollout] = set()

    def _begin_on(self, prompts: PromptSet, max_epochs: int | None) -> None:
        super()._begin_on(prompts, max_epochs)
        self._has_played, self._unplayed = False, 0

    def interrupt(self) -> None:
        for rollout in self._playing.copy():
            rollout.interrupt()

    def _episode(self, row: PromptRow, chat: ChatFormat) -> Episode:
        raise NotImplementedError

    def _prompt(self, given: str | Messages, chat: ChatFormat) -> str | Messages:
        """Turns need a template, so plain text is a user's message."""
        return given if isinstance(given, Rendered) else as_messages(given)

    def play(
        self, sampler: Sampler, draws: Sequence[Draw], n: int, params: SamplingParams, stream: str
    ) -> EpisodeBatch:
        if not hasattr(sampler, "dialogues"):
            raise InputError(
                f"Episodes of several turns need a sampler with `dialogues`; {type(sampler).__name__} has none."
            )
        self.open()
        chat, prompt_room = sampler.chat, self._room(sampler, params)

        def group(draw: Draw) -> Group:
            opening = Opening(draw.row.prompt, self._prompt(draw.row.prompt, chat), draw.ids)
            return Group(opening, self._key(draw, stream), lambda: [self._episode(draw.row, chat) for _ in range(n)])

        def reopened(given: str | Messages) -> Opening | None:
            fitted = self._fit(given, chat, prompt_room)
            if fitted is None or fitted.is_cut:
                self._warn_once("A prompt from the env's reset", given, chat, prompt_room)
            return None if fitted is None else Opening(given, self._prompt(given, chat), fitted.ids, fitted.is_cut)

        replies = ObservationEncoder(chat, self._max_observation, self._inline_form)
        room = room_for_prompt(sampler.context, params.max_new_tokens)
        costs = [len(draw.ids) + n * params.max_new_tokens * self.max_turns for draw in draws]
        with sampler.multi_turn(params) as dialogues:
            rollout = Rollout(dialogues, chat, replies, reopened, self.max_turns, room, self.concurrency)
            self._playing.add(rollout)
            try:
                groups = ranks.divide(draws, costs, lambda mine: rollout.play(list(map(group, mine))), "episodes")
            finally:
                self._playing.remove(rollout)
        self.waited = rollout.waited
        asked = [draw for draw, played in zip(draws, groups, strict=True) for _ in played]
        self._has_played = self._has_played or bool(asked)
        if not self._has_played:
            self._unplayed += len(draws)
            if self._unplayed >= min(len(self._split.train), _MOST_UNPLAYED):
                raise InputError(
                    f"Every prompt from the env's reset is longer than {prompt_room} tokens, so all were skipped. "
                    f"{MORE_ROOM}"
                )
        return _as_batch(asked, [one for played in groups for one in played], params)


class MultiTurnEnv(EpisodeEnv):
    """Plays the rows of `data` against an `Env`. `env` is its class, or any function that makes one for an episode.

    A step that takes over `timeout` seconds ends its episode, which gets the worst score of its batch.
    """

    rows_are_tasks = True

    def __init__(
        self, data: Any, env: Callable[[], Env], *, timeout: float = defaults.ENV_TIMEOUT, **options: Any
    ) -> None:
        if not callable(env):
            raise InputError("Each episode needs an env of its own, so pass the env's class and not an instance.")
        super().__init__(data, **options)
        self._make, self._timeout = env, timeout

    def _episode(self, row: PromptRow, chat: ChatFormat) -> Episode:
        return UserEpisode(self._make, row, self._timeout)


def _as_batch(asked: Sequence[Draw], played: Sequence[Trajectory], params: SamplingParams) -> EpisodeBatch:
    counts = [{**one.counts, "turns": len(one.texts)} for one in played]
    names = dict.fromkeys(name for found in counts for name in found)
    return batch_of(
        asked,
        played,
        params,
        prompts=[one.opening.given for one in played],
        prompt_ids=[list(one.opening.ids) for one in played],
        responses=["\n".join(one.texts) for one in played],
        mask=pad([one.is_own for one in played], torch.bool),
        turns=[one.turns for one in played],
        step_rewards=pad([one.rewards for one in played], torch.float32),
        env_scores=torch.tensor([math.fsum(one.rewards) if one.is_rewarded else math.nan for one in played]),
        env_counts={name: torch.tensor([float(found.get(name, 0)) for found in counts]) for name in names},
    )
