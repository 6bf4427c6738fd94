"""What a start or a resume writes into the run folder about the run itself."""

from __future__ import annotations

import datetime
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_rlhf.config.layers import as_dict
from ding_rlhf.config.schema import RunConfig
from ding_rlhf.config.stored import storable
from ding_rlhf.data.chat import template_clock
from ding_rlhf.run import folder as run_folder
from ding_rlhf.run import migration
from ding_rlhf.run.change_rules import JudgedChange, Verdict
from ding_rlhf.run.config_changes import changes
from ding_rlhf.run.fingerprints import Fingerprint
from ding_rlhf.run.identity import Identity, moment_of
from ding_rlhf.run.resuming import check_resume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRecord:
    """Making one refuses a resume that must not go on. Nothing is written until `write`."""

    identity: Identity
    changes: list[JudgedChange]
    goes_on: bool  # False for a new run
    migration: list[JudgedChange]  # what differs for a run of an earlier release, whatever the user does

    @classmethod
    def of_new_run(cls, parts: Mapping[str, Fingerprint], now: datetime.datetime) -> RunRecord:
        return cls(Identity(dict(parts), now), [], goes_on=False, migration=[])

    @classmethod
    def of_resume(
        cls, folder: Path, stage: str, cfg: RunConfig, parts: Mapping[str, Fingerprint], rows: int, allow_changes: bool
    ) -> RunRecord:
        found = check_resume(folder, stage, cfg, parts, rows, allow_changes)
        before = Identity.read(folder)
        scale = (before.scale if before else 0) + any(change.new_scale for change in found)
        identity = Identity(dict(parts), moment_of(folder) or template_clock.now(), scale)
        is_migrated_now = before is None and run_folder.is_described(folder) and run_folder.began_in_format_1(folder)
        return cls(identity, found, goes_on=True, migration=_migration(folder, cfg, found) if is_migrated_now else [])

    def announce(self) -> None:
        for change in self.migration:
            log.info("The run began under an earlier release. It %s.", change.text)
        for change in self.changes:
            log.warning("The resumed run %s%s.", change.text, ", as is allowed" * (change.verdict is Verdict.IF_MEANT))

    def write(self, folder: Path, stage: str, config: Mapping[str, Any], iteration: int) -> None:
        # In this order, a kill in between can repeat a change's row, but never lose it or its new scale.
        if self.goes_on:
            run_folder.record_changes(folder, iteration, [*self.migration, *self.changes])
            self.identity.write(folder)
        run_folder.record(folder, stage, config, self.goes_on)
        if not self.goes_on:
            self.identity.write(folder)


def _migration(folder: Path, cfg: RunConfig, by_user: list[JudgedChange]) -> list[JudgedChange]:
    found = changes(storable(run_folder.stored_config(folder)), storable(as_dict(cfg)), cfg)
    others = {"exp_name", *(change.key for change in by_user)}
    texts = {c.key: f"has {c.key}: {c.new} written into its config" for c in found if c.key not in others}
    return [
        JudgedChange("format_version", "kept no record of its data and code, so they count as they are now"),
        *(JudgedChange(key, text) for key, text in texts.items()),
        *(JudgedChange("correction", f"goes on with a correction: {text}") for text in migration.corrections(cfg)),
    ]
