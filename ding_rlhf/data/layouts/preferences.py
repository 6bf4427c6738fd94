"""Rows read as answers ranked from best to worst."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.layouts.columns import Layout, Turns, with_tools
from ding_rlhf.data.layouts.row_set import RowSet, UnusableRow
from ding_rlhf.data.messages import Messages, as_messages


@dataclass(frozen=True)
class Preference:
    prompt: str | Messages  # "" where the answers are whole texts with no shared start
    answers: tuple[str, ...]  # 2 to 10, best first, all different and none empty
    margin: float  # by how much a better answer should outscore a worse one; 0 without a `margin` column
    columns: dict[str, Any]
    origin: str


class PreferenceSet(RowSet[Preference]):
    """The pairs and ranked lists of a source in any layout."""

    kind = "preferences"

    def _build(self, cells: Cells, layout: Layout, origin: str) -> Preference:
        prompt, ranked = layout.ranked(cells)
        margin, texts = cells.number("margin"), [_text(answer) for answer in ranked]
        filled = [text for text in texts if text.strip()]
        answers = tuple(dict.fromkeys(filled))
        if len(answers) < 2:
            raise UnusableRow("have an empty answer" if len(filled) < 2 else "have identical answers")
        if len(answers) < len(texts):
            cells.notes.append("rank empty or repeated answers, which are dropped")
        if not prompt:
            cells.notes.append("have no prompt, so their answers are read as whole texts")
        elif not isinstance(ranked[0], str):
            prompt = as_messages(prompt)
        return Preference(with_tools(prompt, cells), answers, margin, cells.columns, origin)


def _text(answer: Turns) -> str:
    if isinstance(answer, str):
        return answer
    if len(answer) > 1 or answer[0]["role"] != "assistant" or answer[0].get("tool_calls"):
        raise UnusableRow("differ in something other than the text of the assistant's last turn")
    return str(answer[0]["content"])
