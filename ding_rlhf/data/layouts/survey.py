"""Telling what a source is for."""

from __future__ import annotations

from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.containers import read_tables
from ding_rlhf.data.layouts.columns import LAYOUTS, PROMPT_COLUMNS, recognise
from ding_rlhf.data.readers.text import Reading
from ding_rlhf.errors import blaming


def kind_of_source(source: Any, layout: str | None = None, reading: Reading | None = None) -> str:
    """The most that the first row holds: "preferences", "demonstrations" or "prompts"."""
    table = read_tables(source, PROMPT_COLUMNS, reading=reading)[0]
    with blaming(table.where(0)):
        row = table.rows[0]
        if not isinstance(row, dict):
            return "prompts"
        cells = Cells(row, table.only_text)
        found = LAYOUTS[layout] if layout else recognise(cells)
        if "chosen" in cells or (found is LAYOUTS["alpaca"] and isinstance(cells.get("output"), list)):
            return "preferences"
        if found is None:
            return "prompts"
        # An OpenRLHF `answer` is as a rule the truth to check against.
        answers = [name for name in found.answer_columns if (found.name, name) != ("openrlhf", "answer")]
        name = cells.first("messages", "conversations")
        turns = cells.turns(name) if name and cells.get(name) else ""
        is_answered = not isinstance(turns, str) and turns[-1]["role"] == "assistant"
        return "demonstrations" if is_answered or found.name == "text" or cells.first(*answers) else "prompts"
