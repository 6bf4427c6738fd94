"""Which prompts a stored run was trained on, so that an evaluation can say whether it scores any of them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ding_rlhf.config.layers import section_of
from ding_rlhf.config.schema import RLConfig
from ding_rlhf.config.stored import python_name
from ding_rlhf.data import PromptSet
from ding_rlhf.data.splits import Split, hold_out
from ding_rlhf.errors import InputError
from ding_rlhf.run.folder import RunFolder
from ding_rlhf.run.identity import Identity
from ding_rlhf.run.migration import read_migrated_config

log = logging.getLogger(__name__)
CountTrained = Callable[[Sequence[Any]], int]


def trained_row_counter(run: Path, cfg: RLConfig, prompts: PromptSet, split: Split) -> CountTrained | None:
    """Return a function that counts how many of some rows `run` trained on, or None if that is no longer known.

    `prompts` and `split` are the evaluation's own, as `cfg` describes them.
    """
    stored, identity = read_migrated_config(run), Identity.read(RunFolder(run))
    data = section_of(stored, "data")
    digest = identity.parts["data.train"].meaning if identity and "data.train" in identity.parts else None
    held_out = data.get("held_out") if data.get("eval") is None else 0
    is_from_python = python_name(data.get("train")) is not None
    if cfg.data.eval is None:
        has_same_name = is_from_python or cfg.data.train == data.get("train")
        has_same_rows = prompts.digest() == digest if digest else has_same_name
        if has_same_rows and cfg.data.held_out == held_out:
            return split.count_trained
        if has_same_name and not has_same_rows:
            raise InputError(
                f"{prompts.name} has changed since the run in {run} was trained on it, so its held-out prompts are not "
                "known. Put the rows back, or name the prompts to score as data.eval."
            )
    try:
        if is_from_python:
            raise InputError("its rows were given from Python")
        decoding: dict[str, Any] = {key: data.get(key) for key in ("encoding", "quoting")}
        trained = PromptSet(data.get("train"), data.get("prompt_key"), data.get("layout"), **decoding)
        if digest and trained.digest() != digest:
            raise InputError(f"{trained.name} has changed")
    except InputError as error:
        log.warning("It is not known whether the run was trained on these prompts: %s.", str(error).rstrip("."))
        return None
    return hold_out(trained, held_out, section_of(stored, "env").get("use") is not None).count_trained
