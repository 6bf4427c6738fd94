"""The config's `data` section."""

from __future__ import annotations

from typing import Any, Literal

from ding_rlhf.bonus.schema_types import Count, Section, Text


class Data(Section):
    train: Any
    eval: Any = None
    layout: Text | None = None
    encoding: Text | None = None
    shuffle: bool = True
    overlong: Literal["cut", "skip"] = "cut"


class Prompts(Data):
    ptx: Any = None
    prompt_key: Text | None = None
    max_prompt_tokens: Count | None = None
