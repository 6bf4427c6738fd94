"""Rows read as prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.layouts.columns import PROMPT_COLUMNS, Layout, column_prompt, with_tools
from ding_rlhf.data.layouts.row_set import RowSet, UnusableRow
from ding_rlhf.data.messages import Messages, Rendered, check_prompt
from ding_rlhf.data.readers.text import Encoding, Quoting
from ding_rlhf.errors import InputError

__all__ = ["Messages", "PromptRow", "PromptSet", "check_prompt"]


@dataclass(frozen=True)
class PromptRow:
    prompt: str | Messages
    columns: dict[str, Any]  # the whole row, unchanged, plus `ground_truth` where the layout has one
    origin: str  # "prompts.jsonl, row 3"


class PromptSet(RowSet[PromptRow]):
    """The prompts of a source in any layout. With `key`, that column is the prompt as it stands."""

    kind = "prompts"

    def __init__(
        self,
        source: Any,
        key: str | None = None,
        layout: str | None = None,
        *,
        held_out: bool = False,
        encoding: Encoding = None,
        quoting: Quoting = None,
    ) -> None:
        self._key = key
        super().__init__(source, layout, held_out=held_out, encoding=encoding, quoting=quoting)

    def _build(self, cells: Cells, layout: Layout, origin: str) -> PromptRow:
        prompt = self._prompt(cells, layout)
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            asked = max((place for place, turn in enumerate(prompt) if turn["role"] != "assistant"), default=-1)
            if asked < 0:
                raise InputError("the prompt has only the assistant's turns.")
            prompt = prompt[: asked + 1]
            cells.notes.append("end with an answer, which is dropped from the prompt")
        if "ground_truth" not in cells.columns and (truth := layout.truth(cells)) is not None:
            cells.columns["ground_truth"] = truth
        return PromptRow(with_tools(prompt, cells), cells.columns, origin)

    def _prompt(self, cells: Cells, layout: Layout) -> str | Messages:
        if not any(name in cells for name in ([self._key] if self._key else [*PROMPT_COLUMNS, "turns"])):
            raise cells.missing(self._key or "prompt", " (data.prompt_key names another)")
        prompt = column_prompt(cells, self._key) if self._key else layout.context(cells)
        if prompt:
            return Rendered(prompt) if layout.name == "dahoas" and isinstance(prompt, str) else prompt
        if self._key or "chosen" not in cells:
            raise InputError(f"'{self._key or cells.first(*PROMPT_COLUMNS)}' is empty.")
        if shared := layout.ranked(cells)[0]:
            return shared
        raise UnusableRow("have answers that share no prompt")
