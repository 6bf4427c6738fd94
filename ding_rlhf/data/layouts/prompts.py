"""`PromptSet`: rows read as prompts, for RL and evaluation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.layouts.columns import PROMPT_COLUMNS, Layout, attach_tools, read_prompt
from ding_rlhf.data.layouts.row_set import RowSet, UnusableRow
from ding_rlhf.data.messages import Messages, Rendered
from ding_rlhf.data.readers.text import Encoding, Quoting
from ding_rlhf.errors import InputError


@dataclass(frozen=True)
class PromptRow:
    """One prompt.

    Attributes:
        prompt: Text to continue, or messages that do not end with the assistant's.
        columns: The whole row, unchanged, plus `ground_truth` where the layout has one. Reward functions get these.
        origin: Where it is from, such as "prompts.jsonl, row 3".
    """

    prompt: str | Messages
    columns: dict[str, Any]
    origin: str


class PromptSet(RowSet[PromptRow]):
    """The prompts of a source in any layout. With `key`, that column is the prompt. See `RowSet` for the rest."""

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
        prompt = self._find_prompt(cells, layout)
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            questions = [place for place, turn in enumerate(prompt) if turn["role"] != "assistant"]
            if not questions:
                raise InputError("the prompt has only the assistant's turns.")
            prompt = prompt[: questions[-1] + 1]
            cells.notes.append("end with an answer, which is dropped from the prompt")
        if "ground_truth" not in cells.columns and (truth := layout.ground_truth(cells)) is not None:
            cells.columns["ground_truth"] = truth
        return PromptRow(attach_tools(prompt, cells), cells.columns, origin)

    def _find_prompt(self, cells: Cells, layout: Layout) -> str | Messages:
        """Return the prompt's column, or else the start that a preference's answers share."""
        columns = [self._key] if self._key else [*PROMPT_COLUMNS, "turns"]
        if not any(name in cells for name in columns):
            raise cells.missing(self._key or "prompt", " (data.prompt_key names another)")
        prompt = read_prompt(cells, self._key) if self._key else layout.prompt(cells)
        if prompt:
            return Rendered(prompt) if layout.name == "dahoas" and isinstance(prompt, str) else prompt
        if self._key or "chosen" not in cells:
            raise InputError(f"'{self._key or cells.first(*PROMPT_COLUMNS)}' is empty.")
        shared, _ = layout.ranked_answers(cells)
        if not shared:
            raise UnusableRow("have answers that share no prompt")
        return shared
