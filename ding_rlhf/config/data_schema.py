"""The config's `data` section."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from ding_rlhf.config.schema_types import Count, NonNegative, Section, Text
from ding_rlhf.data.chat.overlong import Overlong

HeldOut = Annotated[NonNegative, Field(lt=1)]
HELD_OUT_BESIDE_EVAL = "data.held_out does nothing beside data.eval, which is evaluated instead: drop one of them"


class Data(Section):
    train: Any
    eval: Any = None
    layout: Text | None = None
    # Each holds for every file, or is a mapping from a file's name or pattern to its own value.
    encoding: Text | dict[str, Text] | None = None
    quoting: bool | dict[str, bool] | None = None
    shuffle: bool = True
    overlong: Overlong = "drop_turns"


class Prompts(Data):
    held_out: HeldOut | None = None  # None for a tenth of the prompts, within bounds
    ptx: Any = None
    prompt_key: Text | None = None
    max_prompt_tokens: Count | None = None
