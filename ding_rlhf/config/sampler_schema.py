"""The config's `sampler` section."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ding_rlhf.config.schema_types import Count, NonNegative, Positive, Section, Text, Whole, as_list


class Servers(Section):
    server: Literal["vllm", "sglang", "llama_cpp", "openai"]
    urls: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]
    api_key_env: Annotated[list[Text | None] | None, BeforeValidator(as_list)] = None  # one for all, or one for each
    model: Text | None = None  # the servers' name for it
    weights: Text | None = None  # a folder that the servers see at the same path
    concurrency: Count = 64  # for each URL
    retries: Whole = 4
    timeout: Positive = 600.0
    patience: NonNegative = 300.0
    tolerance: Positive = 0.2

    @model_validator(mode="after")
    def _keys_match(self) -> Self:
        if self.api_key_env is not None and len(self.api_key_env) not in (1, len(self.urls)):
            raise ValueError(f"api_key_env must name one variable, or one for each of the {len(self.urls)} urls")
        return self
