"""Talking to a trained model, and to the one that it started from."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ding_rlhf.chat.target import ChatSampling, ChatSubject
from ding_rlhf.config.files import is_template_file
from ding_rlhf.data.batch import FinishReason
from ding_rlhf.data.chat.detokenize import TextStream
from ding_rlhf.data.chat.history import drop_old_turns
from ding_rlhf.data.messages import Messages, Rendered, said
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.distributed.randomness import stable_key
from ding_rlhf.envs.chat import room_for_prompt
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.generation import LocalSampler, Request, SamplingParams
from ding_rlhf.generation.protocol import Token
from ding_rlhf.run.checkpoint import Checkpoint, export_checkpoint

log = logging.getLogger(__name__)
USUAL_ANSWER = 256  # tokens, where no run or override sets a limit


class Conversation:
    """With `is_text`, each line is continued on its own, and nothing is remembered."""

    def __init__(self, sampler: LocalSampler, params: SamplingParams, is_text: bool, seed: int) -> None:
        self.params, self.is_text = params, is_text
        self.messages: Messages = []
        self._sampler, self._chat, self._seed, self._asked = sampler, sampler.chat, seed, 0
        self._room = room_for_prompt(sampler.context, params.max_new_tokens)

    def pose(self, text: str) -> list[int] | None:
        """Return the ids to answer from, or None if the line is too long by itself. The log says what had to go."""
        self._asked += 1
        prompt: str | Messages = Rendered(text) if self.is_text else [*self.messages, said("user", text)]
        if self._fits(prompt):
            return self._chat.encode(prompt)
        shorter = None if self.is_text else drop_old_turns(prompt, self._fits)
        if shorter is None:
            log.warning(
                "That line is skipped: its prompt is longer than the %d tokens that there is room for. Shorten it, or "
                "lower max_new_tokens.", self._room,
            )  # fmt: skip
            return None
        dropped = len(prompt) - len(shorter)
        for question in self.messages[:dropped:2]:
            log.warning("The context is full, so the exchange that began %r is dropped.", question["content"][:40])
        del self.messages[:dropped]
        return self._chat.encode(shorter)

    def _fits(self, prompt: str | Messages) -> bool:
        return len(self._chat.encode(prompt, self._room)) <= self._room

    def answer(self, text: str, ids: list[int], write: Callable[[str], None]) -> FinishReason:
        """`ids` are from `pose(text)`. An answer that is interrupted is remembered as far as it came."""
        stream = TextStream(self._chat, ids if self.is_text else ())

        def watch(token: Token) -> None:
            if token.finish_reason != "stop":
                write(stream.add(token.id))

        try:
            request = Request(ids, key=stable_key(self._seed, self._asked))
            ((completion,),) = self._sampler.complete([request], self.params, watch=watch)
            write(stream.end())
        finally:
            if not self.is_text:
                self.messages += [said("user", text), said("assistant", stream.text)]
        return completion.finish_reason


@contextlib.contextmanager
def conversations(subject: ChatSubject, start: str | None, is_text: bool | None) -> Iterator[dict[str, Conversation]]:
    """With the trained model, and with `start` under the same template, stop ids and noise."""
    settings = subject.settings
    options = settings.model_dump(exclude={*ChatSampling.model_fields, "seed"})
    if settings.chat_template and is_template_file(settings.chat_template):
        # The file may have changed since, and the model was saved with the text that it had.
        is_runs = settings.chat_template == subject.config.get("chat_template")
        with blaming("chat_template"):
            options["chat_template"] = None if is_runs else read_text(Path(settings.chat_template))
    with tempfile.TemporaryDirectory(prefix="ding-rlhf-chat-") as scratch:
        folder = _exported(subject, Path(scratch, "model")) if subject.needs_export else subject.weights
        samplers = {"trained": (trained := LocalSampler(str(folder), **options))}
        if start:
            with blaming("The starting model"):
                samplers["start"] = LocalSampler(start, trained.chat.tokenizer, **options)
        sampling = settings.model_dump(include=set(ChatSampling.model_fields))
        sampling["max_new_tokens"] = settings.max_new_tokens or min(USUAL_ANSWER, trained.context // 2)
        sampling["stop_ids"] = [*trained.model.stop_ids, *settings.stop_ids]
        is_text = _is_text(subject, trained) if is_text is None else is_text
        yield {
            name: Conversation(sampler, SamplingParams(**sampling), is_text, settings.seed)
            for name, sampler in samplers.items()
        }


def _is_text(subject: ChatSubject, sampler: LocalSampler) -> bool:
    for key in ("chat_template", "system_prompt"):  # overriding one asks for a chat
        if getattr(subject.settings, key) not in (None, subject.config.get(key)):
            return False
    if (found := subject.continues_text(sampler.chat)) is None:
        log.warning("The run's data cannot be read here, so chat is assumed. If it was plain text, add --text.")
    return bool(found)


def _exported(subject: ChatSubject, folder: Path) -> Path:
    """A live run may remove a checkpoint while it is being read. There is a newer one then."""
    while True:
        listed = set(subject.weights.glob("iter_*"))
        try:
            checkpoint = Checkpoint.find(subject.weights)
            export_checkpoint(checkpoint, folder, subject.settings.trust_remote_code)
        except Exception:
            if not subject.weights.exists():
                raise InputError(f"{subject.weights} was removed while it was being read.") from None
            if listed == set(subject.weights.glob("iter_*")):
                raise
        else:
            if checkpoint.path.exists():
                log.info("The weights are those of %s.", checkpoint.path)
                return folder
        shutil.rmtree(folder, ignore_errors=True)
