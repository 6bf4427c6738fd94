"""Episodes of several turns, each at its own pace: the model samples for some while the env answers others."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import queue
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from ding_rlhf.data.batch import FinishReason
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.messages import Messages, as_messages, said
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.envs.episodes import Episode
from ding_rlhf.envs.observations import ObservationEncoder
from ding_rlhf.envs.protocol import Step
from ding_rlhf.generation.protocol import Completion, MultiTurnSession, Request
from ding_rlhf.tools.threads import on_episode_loop

_STRAGGLERS = 0.01  # seconds that an idle sampler waits for one more reply, so that it begins on a batch
_CLOSING = 5.0  # seconds for envs to close after an error


@dataclass(frozen=True)
class Opening:
    given: str | Messages  # the row's value, or the env's
    posed: str | Messages  # as the template takes it; text is continued as it stands
    ids: list[int]
    is_cut: bool = False


@dataclass(frozen=True)
class Group:
    """The episodes of one draw."""

    opening: Opening
    key: int
    episodes: Callable[[], list[Episode]]


@dataclass
class Trajectory:
    """All that follows the prompt. The first six lists are per token."""

    opening: Opening
    ids: list[int] = field(default_factory=list)
    is_own: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    sampling_masks: list[bytes] = field(default_factory=list)  # this and the next are empty if the sampler gives none
    masked_log_probs: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # of the model's turns
    turns: Messages = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    is_rewarded: bool = False
    finish_reason: FinishReason = "stop"

    def add_turn(self, completion: Completion) -> None:
        self._extend(completion.ids, completion.log_probs, is_own=True)
        self.sampling_masks += completion.sampling_masks
        self.masked_log_probs += completion.masked_log_probs

    def add_reply(self, ids: list[int]) -> None:
        """Add the env's tokens."""
        self._extend(ids, [0.0] * len(ids), is_own=False)
        if self.sampling_masks:
            self.sampling_masks += [b""] * len(ids)
            self.masked_log_probs += [0.0] * len(ids)

    def _extend(self, ids: list[int], log_probs: list[float], is_own: bool) -> None:
        self.ids += ids
        self.is_own += [is_own] * len(ids)
        self.log_probs += log_probs or [0.0] * len(ids)
        self.rewards += [0.0] * len(ids)


@dataclass(eq=False)
class Rollout:
    """One rank's share of the episodes. Envs work in the background, and all else is done on the caller's thread."""

    dialogues: MultiTurnSession
    chat: ChatFormat
    replies: ObservationEncoder
    reopened: Callable[[str | Messages], Opening | None]  # for a prompt from an env's reset; None if it is skipped
    max_turns: int
    room: int  # the most tokens before a turn
    concurrency: int
    waited: float = 0.0  # seconds with nothing to sample

    def __post_init__(self) -> None:
        self._open: dict[int, Episode] = {}  # by identity
        self._playing: dict[int, tuple[Episode, Trajectory]] = {}  # by dialogue
        self._queued: deque[tuple[Callable[[], Coroutine[Any, Any, Any]], Callable[[Any], None]]] = deque()
        self._running: dict[concurrent.futures.Future[Any], Callable[[Any], None]] = {}
        self._ready: queue.SimpleQueue[concurrent.futures.Future[Any] | None] = queue.SimpleQueue()

    def play(self, groups: Sequence[Group]) -> list[list[Trajectory]]:
        """Return each group's trajectories: none where the env's reset gave a prompt that is skipped."""
        waiting, played = deque(groups), []
        try:
            while waiting or self._open:
                while waiting and len(self._open) < self.concurrency:
                    played.append(self._admit(waiting.popleft()))
                if self.dialogues.busy:
                    for dialogue, completion in self.dialogues.advance():
                        self._after_turn(dialogue, completion)
                self._take_answers()
        finally:
            for future in self._running:
                future.cancel()
            concurrent.futures.wait([on_episode_loop(episode.close()) for episode in self._open.values()], _CLOSING)
        return played

    def interrupt(self) -> None:
        self._ready.put(None)

    def _ask(self, work: Callable[[], Coroutine[Any, Any, Any]], then: Callable[[Any], None]) -> None:
        self._queued.append((work, then))
        self._start_queued()

    def _start_queued(self) -> None:
        while self._queued and len(self._running) < self.concurrency:
            work, then = self._queued.popleft()
            future = on_episode_loop(work())
            self._running[future] = then
            future.add_done_callback(self._ready.put)

    def _take_answers(self) -> None:
        """Deal with all that the envs have answered. With nothing to sample, wait for an answer first."""
        is_idle = not self.dialogues.busy
        patience = None if is_idle else 0.0
        with contextlib.suppress(queue.Empty):
            while self._running:
                began = time.perf_counter()
                try:
                    future = self._ready.get(timeout=patience)
                finally:
                    self.waited += (time.perf_counter() - began) * is_idle
                if future is None:
                    raise concurrent.futures.CancelledError
                self._running.pop(future)(future.result())
                self._start_queued()
                patience = _STRAGGLERS * is_idle

    def _admit(self, group: Group) -> list[Trajectory]:
        episodes = group.episodes()
        trajectories = [Trajectory(group.opening) for _ in episodes]
        unready, overlong = set(range(len(episodes))), set[int]()

        def after_reset(place: int, prompt: str | Messages | None) -> None:
            opening = group.opening if prompt is None else self.reopened(prompt)
            if opening is None:
                overlong.add(place)
            else:
                trajectories[place].opening = opening
            unready.remove(place)
            if unready:
                return
            if overlong:  # the whole group goes, since its answers are compared with each other
                trajectories.clear()
                for episode in episodes:
                    self._close(episode)
            else:
                self._begin(group.key, episodes, trajectories)

        for place, episode in enumerate(episodes):
            self._open[id(episode)] = episode
            self._ask(functools.partial(episode.reset, group.key % 2**32), functools.partial(after_reset, place))
        return trajectories

    def _begin(self, key: int, episodes: list[Episode], trajectories: list[Trajectory]) -> None:
        """Episodes with one prompt share its prefill."""
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place, trajectory in enumerate(trajectories):
            alike[tuple(trajectory.opening.ids)].append(place)
            trajectory.counts.update(cut=int(trajectory.opening.is_cut))
        for ids, places in alike.items():
            request = Request(list(ids), len(places), stable_key(key, "opening", places[0]) if places[0] else key)
            for dialogue, place in zip(self.dialogues.begin(request), places, strict=True):
                self._playing[dialogue] = episodes[place], trajectories[place]

    def _after_turn(self, dialogue: int, completion: Completion) -> None:
        episode, trajectory = self._playing[dialogue]
        opening = trajectory.opening
        before = [*opening.ids, *trajectory.ids] if trajectory.ids or isinstance(opening.posed, str) else ()
        action = completion.text(self.chat, before)
        trajectory.texts.append(action)
        trajectory.turns.append(said("assistant", action))
        trajectory.add_turn(completion)
        trajectory.finish_reason = completion.finish_reason
        trajectory.counts.update(cut_turns=int(completion.finish_reason == "length"))
        is_full = len(opening.ids) + len(trajectory.ids) > self.room
        is_last = is_full or len(trajectory.texts) == self.max_turns
        if is_last:
            self.dialogues.end(dialogue)
        self._ask(
            functools.partial(episode.step, action, is_last), functools.partial(self._after_step, dialogue, is_last)
        )

    def _after_step(self, dialogue: int, is_last: bool, step: Step | None) -> None:
        episode, trajectory = self._playing[dialogue]
        if step is None:  # the earlier steps' rewards stay, or hanging the env would wipe out their penalties
            trajectory.finish_reason = "timeout"
        else:
            trajectory.counts.update({str(name): float(count) for name, count in step.counts.items()})
            if step.reward is not None:
                trajectory.rewards[-1], trajectory.is_rewarded = float(step.reward), True
            if not step.done and not is_last and self._reply(dialogue, trajectory, step):
                return
            if not step.done and trajectory.finish_reason != "length":
                trajectory.finish_reason = "max_turns" if len(trajectory.texts) == self.max_turns else "context"
        if not is_last:
            self.dialogues.end(dialogue)
        del self._playing[dialogue]
        self._close(episode)

    def _close(self, episode: Episode) -> None:
        self._ask(episode.close, lambda _: self._forget(episode))

    def _forget(self, episode: Episode) -> None:
        del self._open[id(episode)]

    def _reply(self, dialogue: int, trajectory: Trajectory, step: Step) -> bool:
        """False if the context has no room for the reply and another turn."""
        opening, stop_id = trajectory.opening, trajectory.ids[-1] if trajectory.finish_reason == "stop" else None
        room = self.room - len(opening.ids) - len(trajectory.ids)
        inline = step.inline and stop_id not in self.chat.tokenizer.all_special_ids  # a closed turn has no inside
        reply = self.replies.encode(opening.posed, stop_id, as_messages(step.observation), inline, room)
        if reply is not None:
            trajectory.add_reply(reply.ids)
            trajectory.turns += reply.messages
            trajectory.counts.update(cut=reply.cut)
            self.dialogues.reply(dialogue, reply.ids)
        return reply is not None
