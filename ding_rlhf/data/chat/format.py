"""How prompts become token ids for one tokenizer, and answers become text."""

from __future__ import annotations

import copy
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ding_rlhf.data import tool_turns
from ding_rlhf.data.chat import template_clock
from ding_rlhf.data.chat.history import drop_old_turns, starting_at, turn_starts
from ding_rlhf.data.layouts.pairs import common_prefix_length
from ding_rlhf.data.messages import Messages, Rendered, WithTools, as_messages, carry_tools, said
from ding_rlhf.errors import InputError, describe

__all__ = ["DEFAULT_TEMPLATE", "ChatFormat", "as_messages"]

log = logging.getLogger(__name__)

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ (message['content'] or '') | trim }}"
    "{% if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token or '' }}{% endif %}"
    "{% if add_generation_prompt or not loop.last %}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_END_CHARACTERS = 2**14  # the least that is kept at each end of an abridged text
_ASKED = [said("user", "a")]
_CALLED = [*_ASKED, tool_turns.calling(tool_turns.PROBE_NAME, {"x": "y"})]
_PROBES = {
    "system": [said("system", tool_turns.PROBE_NAME), *_ASKED],
    "tools": _ASKED,
    "calls": _CALLED,
    "results": [*_CALLED, tool_turns.answering(tool_turns.PROBE_NAME, tool_turns.PROBE_RESULT)],
}


def abridge_threshold(limit: int) -> int:
    """Return a number of tokens so far past `limit` that no change at the edge of a text could bring it within."""
    return 2 * limit + 256


class ChatFormat:
    """Plain text gets the tokenizer's special tokens. Messages get the template's, and no others."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template: str | None = chat_template  # None for the tokenizer's own
        self.template_kwargs = dict(chat_template_kwargs or {})
        self.system_prompt = system_prompt
        self.bos_ids = self._opening_ids()
        self._probes: dict[tuple[str, str | None, bool], str] = {}

    def copy(self) -> ChatFormat:
        """For another thread: a fast tokenizer changes its own settings as it is called."""
        return copy.deepcopy(self)

    def _opening_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before plain text."""
        marked, bare = self._ids("a", specials=True), self._ids("a", specials=False)
        return marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def _ids(self, text: str, specials: bool) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=specials, verbose=False)["input_ids"])

    def abridge(self, text: str, limit: int | None) -> str:
        """Return the text, or just its two ends if each alone has well over `limit` tokens.

        That spares tokenising megabytes, and leaves the first and last `limit` ids as they were. The ends are measured
        in tokens, since a tokenizer may make very few of a long text.
        """
        if limit is None:
            return text
        size = max(_END_CHARACTERS, 8 * limit)
        while len(text) > 4 * size:
            ends = text[:size], text[-size:]
            if all(len(self._ids(end, specials=False)) > abridge_threshold(limit) for end in ends):
                return "".join(ends)
            size *= 2
        return text

    def _plain_ids(self, text: str, limit: int | None = None) -> list[int]:
        """With the tokenizer's special tokens, but no second BOS where the text spells one out."""
        ids, count = self._ids(self.abridge(text, limit), specials=True), len(self.bos_ids)
        return ids[count:] if count and ids[count : 2 * count] == self.bos_ids else ids

    @functools.cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Matches the tokens added to the vocabulary, with which templates mark turns."""
        added = {*self.tokenizer.get_added_vocab(), *self.tokenizer.all_special_tokens}
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def add_system_prompt(self, prompt: str | Messages) -> str | Messages:
        """The prompt with the system prompt in place. Plain text becomes a user's message only if there is one."""
        if self.system_prompt is None or self.is_plain(prompt):
            return prompt
        messages = as_messages(prompt)
        has_own = messages[0]["role"] == "system"
        return messages if has_own else carry_tools([said("system", self.system_prompt), *messages], prompt)

    def is_plain(self, prompt: Any) -> bool:
        """Whether an answer continues the prompt's own text, with no template between them."""
        return isinstance(prompt, str) and (self.system_prompt is None or isinstance(prompt, Rendered) or not prompt)

    def encode(self, prompt: str | Messages, limit: int | None = None) -> list[int]:
        """The ids that the model continues from. A prompt that is far over `limit` may be `abridged`."""
        prompt = self.add_system_prompt(prompt)
        if isinstance(prompt, str):
            return self._plain_ids(prompt, limit)
        return self._ids(self.abridge(self.render(prompt, add_generation_prompt=True), limit), specials=False)

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        """The messages as the template writes them."""
        self._settle_template()
        return self._render(messages, add_generation_prompt=add_generation_prompt)

    def _settle_template(self) -> None:
        """A model that has none gets the default one from here on."""
        if self.template is None and not self.tokenizer.chat_template:
            log.info("The model has no chat template, so messages are written as 'User: ...\\n\\nAssistant: ...'.")
            opening = json.dumps(self.tokenizer.decode(self.bos_ids), ensure_ascii=False)
            self.template = ("{{ " + opening + " }}" if self.bos_ids else "") + DEFAULT_TEMPLATE

    def adopt_template(self) -> None:
        """Make the template in use the tokenizer's own, as it will be for whoever loads the saved model."""
        self.render([said("user", "a")])
        self.tokenizer.chat_template = self.template or self.tokenizer.chat_template

    def encode_answer(self, answer: str, after: str = "", limit: int | None = None) -> list[int]:
        """Given the text that it comes `after`, the answer gets no space that some tokenizers put before a text."""
        answer, after = self.abridge(answer, limit), self.abridge(after, 0)
        lead, whole = self._ids(after, specials=False), self._ids(after + answer, specials=False)
        return whole[len(lead) :] if whole[: len(lead)] == lead else self._ids(answer, specials=False)

    def add_tools(self, messages: Messages, tools: list[Any], how_to_call: str) -> Messages:
        """`messages` with `tools`: in the template's own way if it has one, or else listed in the first message."""
        self._settle_template()
        return self._offering(messages, tools, how_to_call, self.template)

    def example_call(self) -> str | None:
        """How the template writes a call of `tool_turns.PROBE_NAME`. None if it has no place for tools or calls."""
        self._settle_template()
        asked, whole = (self._probe(kind, self.template, has_tools=True) for kind in ("tools", "calls"))
        written = whole[common_prefix_length(asked, whole) :]
        return written if tool_turns.PROBE_NAME in asked and tool_turns.PROBE_NAME in written else None

    def _offering(self, messages: Messages, tools: list[Any], how_to_call: str, template: str | None) -> Messages:
        if tool_turns.PROBE_NAME in self._probe("tools", template, has_tools=True):
            return WithTools(messages, tools)
        takes_system = tool_turns.PROBE_NAME in self._probe("system", template, has_tools=False)
        return tool_turns.with_tool_list(messages, tools, how_to_call, takes_system)

    def _probe(self, kind: str, template: str | None, has_tools: bool) -> str:
        """What the template makes of one kind of message, or "" if it refuses that kind."""
        if (key := (kind, template, has_tools)) not in self._probes:
            messages = WithTools(_PROBES[kind], [tool_turns.PROBE_TOOL]) if has_tools else _PROBES[kind]
            try:
                self._probes[key] = self._apply(messages, chat_template=template, add_generation_prompt=kind == "tools")
            except InputError:
                self._probes[key] = ""
        return self._probes[key]

    def _render(self, messages: Messages, **options: Any) -> str:
        """What the template would drop or refuse of tools, calls and results goes into the text, in Hermes' form."""
        template = options.get("chat_template", self.template)
        is_listed = isinstance(messages, WithTools)
        if isinstance(messages, WithTools):
            messages = self._offering(messages, messages.tools, tool_turns.HOW_TO_CALL["hermes"], template)
        has_tools = isinstance(messages, WithTools)
        if any(message.get("tool_calls") for message in messages):
            offered, called = (
                self._probe(kind, template, True).count(tool_turns.PROBE_NAME) for kind in ("tools", "calls")
            )
            if called <= offered or (is_listed and not has_tools):  # the list asks for calls in Hermes' form
                messages = carry_tools(tool_turns.with_calls_as_text(messages), messages)
        has_results = any(message["role"] == "tool" for message in messages)
        if has_results and tool_turns.PROBE_RESULT not in self._probe("results", template, has_tools):
            messages = carry_tools(tool_turns.with_results_as_user(messages), messages)
        return self._apply(messages, **options)

    def _apply(self, messages: Messages, **options: Any) -> str:
        tools = {"tools": messages.tools} if isinstance(messages, WithTools) else {}
        options = {"chat_template": self.template, **self.template_kwargs, **tools, **options}
        # Parquet gives every message the keys of all, as None; templates test whether a key is there.
        messages = [{k: v for k, v in message.items() if v is not None or k == "content"} for message in messages]
        try:
            template = self.tokenizer.get_chat_template(options["chat_template"], options.get("tools"))
            options["chat_template"] = template_clock.for_rendering(template)
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refuses these messages ({describe(error)}).") from error

    def shorten(self, prompt: str | Messages, limit: int) -> list[int]:
        """At most `limit` ids: messages lose their oldest turns, and what is still too long loses its start."""
        if not isinstance(prompt, str) and (starts := turn_starts(prompt)):
            fitting = drop_old_turns(prompt, lambda shorter: len(self.encode(shorter, limit)) <= limit)
            prompt = fitting or starting_at(prompt, starts[-1])
        return self.truncate_left(self.encode(prompt, limit), limit)

    def truncate_left(self, ids: list[int], limit: int) -> list[int]:
        """The last `limit` ids, but with the BOS or CLS token still in front."""
        if len(ids) <= limit:
            return ids
        opening = self.bos_ids or [self.tokenizer.bos_token_id]
        kept = len(opening) if ids[: len(opening)] == opening and len(opening) < limit else 0
        return ids[:kept] + ids[len(ids) - limit + kept :]

    def encode_exchange(self, prompt: str | Messages, answer: str, limit: int | None = None) -> list[int]:
        """Prompt and answer together, as a reward model reads them. Text far over `limit` may be `abridged`."""
        prompt = self.add_system_prompt(prompt)
        if isinstance(prompt, str):
            return self._plain_ids(prompt + answer, limit)
        messages = carry_tools([*prompt, said("assistant", answer)], prompt)
        if self.tokenizer.chat_template:
            return self._ids(self.abridge(self._render(messages, chat_template=None), limit), specials=False)
        # A model without a template was trained on plain text, so it needs its usual special tokens.
        template = (
            {"chat_template": self.template} if self.template else {"chat_template": DEFAULT_TEMPLATE, "eos_token": ""}
        )
        return self._plain_ids(self._render(messages, **template), limit)

    def decode(self, ids: Sequence[int], after: Sequence[int] = (), specials: bool = False) -> str:
        """The text of `ids`. Given the ids they come `after`, it keeps a leading space that some tokenizers drop."""
        options = {"skip_special_tokens": not specials, "clean_up_tokenization_spaces": False}
        for reach in range(4, 12) if after else ():
            context = list(after[-reach:])
            lead = self.tokenizer.decode(context, **options)
            # A context that starts inside a character would garble the answer's first bytes too.
            if not lead.startswith("\ufffd"):
                whole = self.tokenizer.decode([*context, *ids], **options)
                if whole.startswith(lead):
                    return str(whole[len(lead) :])
        return str(self.tokenizer.decode(list(ids), **options))
