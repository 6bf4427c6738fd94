"""What the columns of a row mean. Each layout is a test that recognises it, and a function that reads its prompt."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.layouts.pairs import is_transcript, split_conversations, split_texts
from ding_rlhf.data.messages import Messages, Rendered, WithTools, as_messages, check_text, describe_value, said
from ding_rlhf.errors import InputError

Turns = str | Messages

PROMPT_COLUMNS = (
    *("prompt", "messages", "instruction", "conversations", "question"),
    *("context_messages", "input", "chosen", "text"),
)
_FINAL_NUMBER = re.compile(r"####\s*\$?([-\u2212]?[\d,]*\.?\d+)\s*$")


def _no_truth(row: Cells) -> None:
    return None


@dataclass(frozen=True)
class Layout:
    name: str
    fits: Callable[[Cells], bool]
    context: Callable[[Cells], Turns]  # the prompt or a whole conversation; "" where the answers hold it
    answer_columns: tuple[str, ...] = ("completion", "response", "output", "chosen")
    truth: Callable[[Cells], Any] = _no_truth

    def ranked(self, row: Cells) -> tuple[Turns, list[Turns]]:
        """The prompt, and the answers from best to worst."""
        prompt = self.context(row)
        if "chosen" not in row and isinstance(outputs := row.get("output"), list):
            if not 2 <= len(outputs) <= 10:
                raise InputError(f"'output' must rank 2 to 10 answers, but has {len(outputs)}.")
            return prompt, [check_text(text, f"'output', answer {n}") for n, text in enumerate(outputs, 1)]
        answers = [row.turns("chosen"), row.turns("rejected")]
        texts = [answer for answer in answers if isinstance(answer, str)]
        conversations = [answer for answer in answers if not isinstance(answer, str)]
        if texts and conversations:
            raise InputError("'chosen' and 'rejected' must both be text, or both be messages.")
        # Some sets have a `prompt` column and yet repeat it in both conversations.
        if conversations and (not prompt or all(turns[0]["role"] != "assistant" for turns in conversations)):
            shared, rests = split_conversations(conversations)
            return shared or "", list(rests)
        if not prompt:
            start, ends = split_texts(texts)
            return start, list(ends)
        return prompt, answers


def with_tools(prompt: Turns, row: Cells) -> Turns:
    if isinstance(prompt, str) or not (tools := row.items("tools")):
        return prompt
    if not all(isinstance(tool, Mapping) for tool in tools):
        row.notes.append("have 'tools' that are not schemas, which the chat template is not given")
        return prompt
    # ShareGPT lists bare functions, where templates expect them wrapped.
    return WithTools(prompt, [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools])


def column_prompt(row: Cells, name: str) -> Turns:
    prompt = row.turns(name)
    is_rendered = isinstance(prompt, str) and is_transcript(prompt) and prompt.rstrip().endswith("Assistant:")
    return Rendered(prompt) if is_rendered else prompt


def _after_system(row: Cells, turns: Turns) -> Turns:
    if not turns:
        return turns
    messages, system = as_messages(turns), row.text("system")
    return [said("system", system), *messages] if system and messages[0]["role"] != "system" else messages


def _trl(row: Cells) -> Turns:
    name = row.first("prompt", "messages")
    is_implicit = "chosen" in row and (name is None or row.get(name) is None)
    return "" if is_implicit else column_prompt(row, name or "prompt")


def _alpaca(row: Cells) -> Turns:
    turns = []
    for pair in row.items("history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"'history' must hold [question, answer] pairs, but has {describe_value(pair)}.")
        turns += [said("user", check_text(pair[0], "'history'")), said("assistant", check_text(pair[1], "'history'"))]
    parts = [check_text(row["instruction"], "'instruction'"), row.text(row.first("input", "context"))]
    if not any(parts):
        raise InputError("'instruction' is empty.")
    return _after_system(row, [*turns, said("user", "\n".join(filter(None, parts)))])


def _openrlhf(row: Cells) -> Turns:
    name = row.first("prompt", "context_messages", "question", "input") or "input"
    return _after_system(row, row.turns(name)) if name == "question" else column_prompt(row, name)


def _is_openrlhf(row: Cells) -> bool:
    if "prompt" in row:
        return "completion" not in row and _has(row, "label", "answer", "margin")
    return "messages" not in row and _has(row, "context_messages", "question", "input")


def _label(row: Cells) -> Any:
    return row.get(row.first("label", "answer") or "label")


def _final_number(row: Cells) -> str | None:
    found = _FINAL_NUMBER.search(answer) if isinstance(answer := row.get("answer"), str) else None
    return found[1].replace(",", "").replace("\u2212", "-") if found else None


def _gsm8k_truth(row: Cells) -> str:
    if (number := _final_number(row)) is None:
        raise InputError("'answer' must end with '#### ' and a number.")
    return number


def _has(row: Cells, *names: str) -> bool:
    return any(name in row for name in names)


def _instead_of_prompt(row: Cells, name: str) -> bool:
    return name in row and row.get("prompt") is None and row.get("messages") is None


def _is_moss(row: Cells) -> bool:
    turns = row.get("turns") or row.get("chosen") if not _has(row, "prompt", "instruction") else None
    return isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)


# The first that fits is taken.
_IN_ORDER = (
    Layout("moss", _is_moss, lambda row: "" if "chosen" in row else row.turns("turns")),
    Layout(
        "sharegpt",
        lambda row: _instead_of_prompt(row, "conversations"),
        lambda row: _after_system(row, row.turns("conversations")),
    ),
    Layout(
        "alpaca",
        lambda row: _instead_of_prompt(row, "instruction"),
        _alpaca,
        ("output", "response", "completion", "chosen"),
    ),
    Layout(
        "gsm8k",
        lambda row: _instead_of_prompt(row, "question") and _final_number(row) is not None,
        lambda row: _after_system(row, row.turns("question")),
        ("answer",),
        _gsm8k_truth,
    ),
    Layout("verl", lambda row: "prompt" in row and _has(row, "reward_model", "data_source"), _trl),
    Layout(
        "dahoas",
        lambda row: is_transcript(row.get("prompt")) and row["prompt"].rstrip().endswith("Assistant:"),
        lambda row: Rendered(check_text(row["prompt"], "'prompt'")),
        truth=_label,
    ),
    Layout("openrlhf", _is_openrlhf, _openrlhf, ("completion", "response", "output", "chosen", "answer"), _label),
    Layout("hh", lambda row: "prompt" not in row and is_transcript(row.get("chosen")), lambda row: ""),
    Layout("trl", lambda row: _has(row, "prompt", "messages", "chosen"), _trl),
    Layout("text", lambda row: "text" in row, lambda row: check_text(row["text"], "'text'"), ()),
)
LAYOUTS = {layout.name: layout for layout in _IN_ORDER}


def recognise(row: Cells) -> Layout | None:
    return next((layout for layout in _IN_ORDER if layout.fits(row)), None)
