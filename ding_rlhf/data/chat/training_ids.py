"""Demonstrations and preferences as token ids. An answer follows the very ids that its prompt has at inference."""

from __future__ import annotations

import bisect
from typing import Any

from ding_rlhf.data.chat.answer_spans import earlier_answers, end_of_turn_token, last_answer
from ding_rlhf.data.chat.format import ChatFormat, abridge_threshold
from ding_rlhf.data.chat.history import turn_starts
from ding_rlhf.data.chat.overlong import conversation_of, row_starting_at
from ding_rlhf.data.layouts.demonstrations import Demonstration
from ding_rlhf.data.layouts.pairs import common_prefix_length
from ding_rlhf.data.layouts.preferences import Preference
from ding_rlhf.data.messages import Messages, as_messages, carry_tools, said
from ding_rlhf.errors import InputError


def end_of_turn_ids(chat: ChatFormat) -> list[int]:
    """The token that training puts at the end of an answer: the template's own, or else EOS."""
    token = end_of_turn_token(chat) if chat.template or chat.tokenizer.chat_template else None
    return [_eos(chat) if token is None else chat.tokenizer.convert_tokens_to_ids(token)]


def encode_demonstration(
    chat: ChatFormat, demonstration: Demonstration, limit: int | None = None
) -> tuple[list[int], list[bool]]:
    """The ids, and for each whether it is trained. The first never is, since nothing predicts it.

    With `limit`, a prompt or an answer that is far longer may lose its middle, as in `ChatFormat.abridged`.
    """
    if _is_plain(chat, demonstration):
        prompt_ids, answer_ids = _before_and_last_answer(chat, demonstration, limit)
        ids = prompt_ids + answer_ids
        return ids, [place >= max(len(prompt_ids), 1) for place in range(len(ids))]
    if limit is not None:
        demonstration = _without_distant_turns(chat, demonstration, limit)
    ids, answer_ids = _before_and_last_answer(chat, demonstration, limit)
    context, first = _context(chat, demonstration)
    trained = [False] * len(ids)
    if spans := earlier_answers(chat, context, first):
        text = chat.render(context, add_generation_prompt=True)
        kept = chat.abridge(text, limit)
        head, lost = common_prefix_length(text, kept), len(text) - len(kept)
        for span in spans:
            edges = [edge if edge <= head else max(edge - lost, head) for edge in span]
            start, end = (common_prefix_length(ids, chat.encode_answer(kept[:edge])) for edge in edges)
            for place in range(max(start, 1), end):
                trained[place] = True
    return ids + answer_ids, trained + [True] * len(answer_ids)


def encode_preference(
    chat: ChatFormat, preference: Preference, limit: int | None = None
) -> tuple[list[int], list[list[int]]]:
    """The prompt's ids, of which there is at least one, and each answer's, which end the turn.

    With `limit`, a prompt or an answer that is far longer may lose its middle, as in `ChatFormat.abridged`.
    """
    prompt = chat.add_system_prompt(preference.prompt)
    if isinstance(prompt, str):
        answers = [_plain_answer(chat, prompt, answer, limit) for answer in preference.answers]
        return _plain_prompt(chat, prompt, limit, needed=True), answers
    answers = [_templated_answer(chat, prompt, said("assistant", answer), limit) for answer in preference.answers]
    return chat.encode(prompt, limit), answers


def demonstration_fits(chat: ChatFormat, demonstration: Demonstration, limit: int) -> bool:
    return sum(map(len, _before_and_last_answer(chat, demonstration, limit))) <= limit


def preference_fits(chat: ChatFormat, preference: Preference, limit: int) -> bool:
    """Whether the prompt and its longest answer are within `limit`, as a language model reads them."""
    prompt, answers = encode_preference(chat, preference, limit)
    return len(prompt) + max(map(len, answers)) <= limit


def exchanges_fit(chat: ChatFormat, preference: Preference, limit: int) -> bool:
    """Whether the prompt and its longest answer are within `limit`, as a reward model reads them."""
    return all(len(chat.encode_exchange(preference.prompt, answer, limit)) <= limit for answer in preference.answers)


def _is_plain(chat: ChatFormat, demonstration: Demonstration) -> bool:
    return isinstance(demonstration.completion, str) and chat.is_plain(demonstration.prompt)


def _context(chat: ChatFormat, demonstration: Demonstration) -> tuple[Messages, int]:
    """The messages before the last answer, and how many of them are the prompt's."""
    opening = as_messages(chat.add_system_prompt(demonstration.prompt))
    earlier = [] if isinstance(demonstration.completion, str) else demonstration.completion[:-1]
    return carry_tools([*opening, *earlier], demonstration.prompt), len(opening)


def _before_and_last_answer(
    chat: ChatFormat, demonstration: Demonstration, limit: int | None
) -> tuple[list[int], list[int]]:
    prompt, completion = demonstration.prompt, demonstration.completion
    if isinstance(prompt, str) and isinstance(completion, str) and chat.is_plain(prompt):
        return _plain_prompt(chat, prompt, limit, needed=False), _plain_answer(chat, prompt, completion, limit)
    context, _ = _context(chat, demonstration)
    answer = said("assistant", completion) if isinstance(completion, str) else completion[-1]
    return chat.encode(context, limit), _templated_answer(chat, context, answer, limit)


def _without_distant_turns(chat: ChatFormat, demonstration: Demonstration, limit: int) -> Demonstration:
    """Drop the turns that lie far before the last `limit` tokens. Each would cost a rendering of the whole."""

    def is_too_short(start: int) -> bool:
        context, _ = _context(chat, row_starting_at(demonstration, start))
        return len(chat.encode(context, limit)) <= abridge_threshold(limit)

    starts = turn_starts(conversation_of(demonstration))
    if not starts or is_too_short(starts[0]):
        return demonstration
    return row_starting_at(demonstration, starts[bisect.bisect_left(starts, True, key=is_too_short) - 1])


def _plain_prompt(chat: ChatFormat, prompt: str, limit: int | None, needed: bool) -> list[int]:
    ids = chat.encode(prompt, limit) if prompt else list(chat.bos_ids)
    if ids or not needed:
        return ids
    return [_eos(chat) if chat.tokenizer.bos_token_id is None else chat.tokenizer.bos_token_id]


def _plain_answer(chat: ChatFormat, prompt: str, answer: str, limit: int | None) -> list[int]:
    ids = chat.encode_answer(answer, prompt, limit)
    if not prompt and ids[:1] == [chat.tokenizer.bos_token_id] and chat.bos_ids:  # the text spells out its BOS
        ids = ids[1:]
    return _ending_in_eos(chat, ids)


def _templated_answer(chat: ChatFormat, prompt: Messages, answer: dict[str, Any], limit: int | None) -> list[int]:
    asked, written, is_closed = last_answer(chat, prompt, answer)
    ids = chat.encode_answer(written, asked, limit)
    return ids if is_closed else _ending_in_eos(chat, ids)


def _ending_in_eos(chat: ChatFormat, ids: list[int]) -> list[int]:
    return ids if ids[-1:] == [_eos(chat)] else [*ids, _eos(chat)]


def _eos(chat: ChatFormat) -> int:
    if chat.tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no EOS token, so the model cannot be taught to end an answer.")
    return int(chat.tokenizer.eos_token_id)
