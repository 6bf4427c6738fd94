"""Rows read as examples to imitate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.layouts.columns import Layout, Turns, with_tools
from ding_rlhf.data.layouts.row_set import RowSet, UnusableRow
from ding_rlhf.data.messages import Messages, as_messages, said
from ding_rlhf.errors import InputError


@dataclass(frozen=True)
class Demonstration:
    """Both parts are text, or both are messages. Bare text has the prompt ""."""

    prompt: str | Messages  # not trained
    completion: str | Messages  # the text is trained, or every turn of the assistant's; the last turn is one
    columns: dict[str, Any]
    origin: str


class DemonstrationSet(RowSet[Demonstration]):
    """The demonstrations of a source in any layout. A preference gives its best answer."""

    kind = "demonstrations"

    def _build(self, cells: Cells, layout: Layout, origin: str) -> Demonstration:
        if "completion" in cells and str(cells.get("label")).lower() == "false":
            raise UnusableRow("are labelled as bad answers")
        prompt, completion = _parts(cells, layout)
        if not isinstance(prompt, str) or not isinstance(completion, str):
            if not prompt:
                prompt, completion = _split_at_first_answer(as_messages(completion))
            turns = [said("assistant", completion)] if isinstance(completion, str) else completion
            prompt, completion = with_tools(as_messages(prompt), cells), _up_to_last_answer(turns, cells)
        elif not completion.strip():
            raise UnusableRow("have an empty answer")
        return Demonstration(prompt, completion, cells.columns, origin)


def _parts(cells: Cells, layout: Layout) -> tuple[Turns, Turns]:
    """The prompt, which is "" for bare text and for a whole conversation, and what follows it."""
    column = cells.first(*layout.answer_columns)
    if column is None:
        return "", _whole(cells, layout)
    if (column == "chosen" and "rejected" in cells) or (column == "output" and _is_ranking(cells["output"])):
        prompt, answers = layout.ranked(cells)
        return prompt, answers[0]
    prompt, answer = layout.context(cells), cells.turns(column)
    if layout.name == "alpaca" and isinstance(answer, str):  # the answers in its history are trained too
        return "", [*as_messages(prompt), said("assistant", answer)]
    return prompt, answer


def _whole(cells: Cells, layout: Layout) -> Turns:
    """A row with no answer column: a conversation, or bare text."""
    if layout.name in ("moss", "sharegpt", "text"):
        return layout.context(cells)
    if name := cells.first("messages", "conversations", "context_messages", "text"):
        return cells.turns(name)
    layout.context(cells)  # a missing prompt is the first fault to name
    raise InputError(f"there is no answer to learn. Add a '{layout.answer_columns[0]}' column.")


def _is_ranking(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _split_at_first_answer(turns: Messages) -> tuple[Messages, Messages]:
    answers = (place for place in range(1, len(turns)) if turns[place]["role"] == "assistant")
    first = next(answers, len(turns))
    return turns[:first], turns[first:]


def _up_to_last_answer(turns: Messages, cells: Cells) -> Messages:
    answers = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not answers:
        raise UnusableRow("have no answer from the assistant")
    filled = [place for place in answers if turns[place].get("tool_calls") or turns[place]["content"].strip()]
    if not filled:
        raise UnusableRow("have an empty answer")
    if filled[-1] + 1 < len(turns):
        cells.notes.append("end with turns that have no answer, which are dropped")
    return turns[: filled[-1] + 1]
