"""The config's `sampler` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator

from ding_rlhf.bonus.schema_types import Section, Text, as_list


class Servers(Section):
    server: Literal["vllm", "sglang", "llama_cpp", "openai"]
    urls: Annotated[list[Text], BeforeValidator(as_list)]
