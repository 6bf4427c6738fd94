"""Which prompts a run was trained on, for an evaluation that must say whether it scores any of them."""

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
from ding_rlhf.run import migration
from ding_rlhf.run.folder import RunFolder
from ding_rlhf.run.identity import Identity
from ding_rlhf.run.resume import migrate_config

log = logging.getLogger(__name__)
CountTrained = Callable[[Sequence[Any]], int]


def trained_row_counter(run: Path, cfg: RLConfig, prompts: PromptSet, split: Split) -> CountTrained | None:
    """Return what counts the rows that `run` trained on, or None where that cannot be known any more.

    `prompts` and `split` are the evaluation's own, as `cfg` describes them.
    """
    with migration.quietly():
        stored = migrate_config(RunFolder(run).read_config(), run)
    data, identity = section_of(stored, "data"), Identity.read(run)
    digest = identity.parts["data.train"].meaning if identity and "data.train" in identity.parts else None
    share = data.get("held_out") if data.get("eval") is None else 0
    is_from_python = python_name(data.get("train")) is not None
    if cfg.data.eval is None:
        has_same_name = is_from_python or cfg.data.train == data.get("train")
        has_same_rows = prompts.digest() == digest if digest else has_same_name
        if has_same_rows and cfg.data.held_out == share:
            return split.count_trained
        if has_same_name and not has_same_rows:
            raise InputError(
                f"{prompts.name} has changed since the run in {run} was trained on it, so its held-out prompts are not "
                "known. Put the rows back, or name the prompts to score as data.eval."
            )
    try:
        if is_from_python:
            raise InputError("its rows were given from Python")
        reading: dict[str, Any] = {key: data.get(key) for key in ("encoding", "quoting")}
        trained = PromptSet(data.get("train"), data.get("prompt_key"), data.get("layout"), **reading)
        if digest and trained.digest() != digest:
            raise InputError(f"{trained.name} has changed")
    except InputError as error:
        log.warning("It is not known whether the run was trained on these prompts: %s.", str(error).rstrip("."))
        return None
    return hold_out(trained, share, section_of(stored, "env").get("use") is not None).count_trained
