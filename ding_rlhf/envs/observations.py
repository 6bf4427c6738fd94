"""An env's reply as the token ids that follow the model's own. Nothing before them is tokenised again."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.messages import Messages, carry_tools, said
from ding_rlhf.data.tool_turns import with_results_as_user
from ding_rlhf.errors import InputError

_ANSWER = "8264019573"  # digits pass through a template's changes of case and its quoting
_SLOT = "3750916482"
_FEWEST_TOKENS = 8  # of an observation that is cut to fit the context
_LONGEST_TOKEN = 32  # characters, near enough; it spares tokenising a huge text


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    messages: Messages  # as the model sees them
    cut: int  # how many of them were cut


class ObservationEncoder:
    """An observation is text throughout: where it spells a control token, the model gets those characters.

    Each message is cut to `max_tokens`. An inline one is put in the place of {result} in `inline_form`.
    """

    def __init__(self, chat: ChatFormat, max_tokens: int, inline_form: str = "{result}") -> None:
        self._chat, self._max_tokens, self._inline_form = chat, max_tokens, inline_form
        tokenizer = chat.tokenizer
        added = {number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        self._control_ids = {*added, *tokenizer.all_special_ids}
        self._forbidden_ids = self._control_ids - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}

    def encode(
        self, prompt: str | Messages, stop_id: int | None, messages: Messages, inline: bool, room: int
    ) -> Reply | None:
        """At most `room` ids, or None if too little would be left. `stop_id` ended the turn, if a token did."""
        limit = self._max_tokens
        while True:
            cuts = [self._cut(message.get("content") or "", limit) for message in messages]
            shown = [{**message, "content": text} for message, (text, _, _) in zip(messages, cuts, strict=True)]
            if inline or isinstance(prompt, str):
                ids = self._literal("".join(self._inline_form.replace("{result}", m["content"]) for m in shown))
            else:
                ids = self._as_turns(prompt, stop_id, shown)
            if len(ids) <= room:
                return Reply(ids, shown, sum(is_cut for _, _, is_cut in cuts))
            limit = max(size for _, size, _ in cuts) - math.ceil((len(ids) - room) / len(messages))
            if limit < _FEWEST_TOKENS:
                return None

    def _cut(self, text: str, limit: int) -> tuple[str, int, bool]:
        """The text, the tokens that are kept of it, and whether that is less than all."""
        kept = text[: limit * _LONGEST_TOKEN].encode(errors="replace").decode()
        while (size := len(self._literal(kept))) > limit:
            kept = kept[: len(kept) * limit // size]
        return (
            (kept, size, False)
            if len(kept) == len(text)
            else (f"{kept}... [{len(text) - len(kept)} more characters]", size, True)
        )

    def _as_turns(self, prompt: Messages, stop_id: int | None, messages: Messages) -> list[int]:
        """What the template writes between the end of one answer's text and the start of the next."""
        literals = {n: m["content"] for n, m in enumerate(messages) if not self._is_harmless(m["content"])}
        slotted = [{**m, "content": f"{_SLOT}{n}{_SLOT}"} if n in literals else m for n, m in enumerate(messages)]
        # A template may write a tool's name too, and the model chose that.
        slotted = [{**m, "name": "tool"} if not self._is_harmless(str(m.get("name", ""))) else m for m in slotted]
        before, text = _ANSWER, self._after_answer(prompt, slotted)
        closing = self._chat.control_tokens.search(text)
        if stop_id in self._control_ids and closing and not text[: closing.start()].strip():
            before, text = closing[0], text[closing.end() :]  # the model has closed its turn itself
        ids: list[int] = []
        for place, part in enumerate(re.split(rf"{_SLOT}(\d+?){_SLOT}", text)):
            ids += self._literal(literals[int(part)]) if place % 2 else self._chat.encode_answer(part, before)
            before = "\n"
        return ids

    def _after_answer(self, prompt: Messages, messages: Messages) -> str:
        """Rendered after a stand-in, since templates rewrite earlier turns: Qwen3's strips their thinking."""

        def rendered(turns: Messages) -> str:
            exchange = carry_tools([said("user", "a"), said("assistant", _ANSWER), *turns], prompt)
            _, found, rest = self._chat.render(exchange, add_generation_prompt=True).partition(_ANSWER)
            if not found:
                raise InputError("The chat template does not write earlier answers, so it cannot hold several turns.")
            return rest

        with contextlib.suppress(InputError):  # some take a result only after a call that they wrote themselves
            return rendered(messages)
        return rendered(with_results_as_user(messages))

    def _is_harmless(self, text: str) -> bool:
        is_marked = _SLOT in text or self._chat.control_tokens.search(text)
        return not is_marked and self._forbidden_ids.isdisjoint(self._chat.encode_answer(text))

    def _literal(self, text: str) -> list[int]:
        """A control token that is tokenised in two parts is ordinary text."""
        edges = [0]
        while found := self._chat.control_tokens.search(text, edges[-1]):
            edges.append(found.start() + 1)
        return [
            token
            for start, end in zip(edges, [*edges[1:], None], strict=True)
            for token in self._piece(text[start:end])
        ]

    def _piece(self, text: str) -> Sequence[int]:
        ids = self._chat.encode_answer(text, after="\n") if text else []
        if len(text) < 2 or self._forbidden_ids.isdisjoint(ids):
            return ids
        # The tokenizer's normaliser has made a control token out of another spelling.
        return [*self._piece(text[: len(text) // 2]), *self._piece(text[len(text) // 2 :])]
