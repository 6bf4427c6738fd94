"""Which run a resume means, the config that it goes on with, and what has changed since the run was saved."""

from __future__ import annotations

import contextlib
import datetime
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ding_rlhf.advice import option
from ding_rlhf.atomic_files import write_file
from ding_rlhf.config.layers import as_dict, section_of
from ding_rlhf.config.presets import apply_preset
from ding_rlhf.config.schema import RunConfig
from ding_rlhf.config.stored import python_name, storable
from ding_rlhf.config.validation import without_indices
from ding_rlhf.data.chat import template_clock
from ding_rlhf.errors import InputError
from ding_rlhf.rl_utils.schedule import rate_factor
from ding_rlhf.run import migration
from ding_rlhf.run.changes import (
    HOW_REWARDS_RUN,
    Change,
    ResumeChange,
    Verdict,
    classify_changes,
    diff_configs,
    is_under,
)
from ding_rlhf.run.fingerprints import Fingerprint
from ding_rlhf.run.folder import RunFolder, numbered_folders
from ding_rlhf.run.identity import Identity, template_time

_Config = TypeVar("_Config", bound=RunConfig)
Check = Callable[[dict[str, Any]], _Config]

# A run that differs in one of these is another job, which a resume with no exp_name does not mean.
_JOB_KEYS = ("seed", "algorithm", "model.actor", "model.base", "data.train", "reward")
# A run that differs in only these is the same experiment, carried further or run on another machine.
_CIRCUMSTANCES = (
    *("max_iter", "max_epochs", "checkpoint", "log", "distributed", "sampler"),
    *("model.token_budget", "model.gradient_checkpointing", *HOW_REWARDS_RUN),
)


def resolve_run_config(
    given: dict[str, Any], check: Check[_Config], stem: str, resume: bool, allow_changes: bool
) -> _Config:
    """Return the config that `check` makes of the user's settings. At a resume, its `exp_name` names the run.

    With no `exp_name`, the run is one of runs/<stem>-<n>. If none is of this job, a new one begins.
    """
    if not resume:
        if allow_changes:
            raise InputError(
                f"{option('allow_changes')} is for a run that goes on. Add {option('resume')}, or leave it out."
            )
        return check(given)
    given = restore_preset_objects(given)
    if place := _left_in_python(given):
        raise InputError(
            f"The run's {place} was given from Python, so its folder does not hold it. Resume from the script or the "
            f"config file that began the run, with {option('resume')}."
        )
    if isinstance(name := given.get("exp_name"), str | os.PathLike) and name:
        return check(migrate_config(given, Path(name).expanduser()))
    return _chosen(given, check, stem, allow_changes)


def restore_preset_objects(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config only names functions and other objects. Those of its own preset are loaded again."""

    def filled(value: Any, preset: Any) -> Any:
        if isinstance(value, dict):
            if callable(preset):  # a reward's part that was a bare function
                preset = {"function": preset}
            return (
                {key: filled(item, preset.get(key)) for key, item in value.items()}
                if isinstance(preset, dict)
                else value
            )
        if isinstance(value, list):
            offered = preset if isinstance(preset, list) else [preset]
            return [filled(item, offered[n]) if n < len(offered) else item for n, item in enumerate(value)]
        name = python_name(value)
        return preset if name and name == getattr(preset, "__name__", type(preset).__name__) else value

    if ":" not in str(stored.get("algorithm")) or not _left_in_python(stored):
        return stored
    return dict(filled(stored, apply_preset({"algorithm": stored["algorithm"]})))


def _left_in_python(value: Any, key: str = "") -> str | None:
    """The first key whose value is only the name of an object."""
    if isinstance(value, dict | list) and not key.startswith("data."):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_left_in_python(item, f"{key}.{name}".lstrip(".")) for name, item in items)), None)
    return key if python_name(value) else None


def migrate_config(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return `given`, migrated if the run in `folder` began under an earlier release."""
    if not RunFolder(folder).has_config() or not RunFolder(folder).began_in_format_1():
        return given
    stage = RunFolder(folder).stage()
    if ("actor" in section_of(given, "model")) != (stage == "rl"):  # `check_resume` will name the run's stage
        return given
    return migration.migrated(given, RunFolder(folder).read_config(), stage)


def _chosen(given: dict[str, Any], check: Check[_Config], stem: str, allow_changes: bool) -> _Config:
    """The run with this very config, or else the only one that differs in no more than its circumstances."""
    differences = {}
    for folder in filter(lambda path: RunFolder(path).has_config(), numbered_folders(f"{stem}-")):
        # A damaged folder is no candidate, and a bad config is refused below.
        with contextlib.suppress(InputError), migration.quietly():
            cfg = check(migrate_config(given, folder) | {"exp_name": str(folder)})
            found = changed_settings(folder, cfg)
            if allow_changes or all(_is_circumstance(c) or not c.is_under(*_JOB_KEYS) for c in found):
                differences[folder] = found
    if not differences:
        return check(given)
    same = [folder for folder, found in differences.items() if not found]
    near = [folder for folder, found in differences.items() if all(map(_is_circumstance, found))]
    if same or len(near) == 1:
        folder = (same or near)[-1]
        return check(migrate_config(given, folder) | {"exp_name": str(folder)})
    lines = [f"  {folder}: this config {'; '.join(map(str, found[:3]))}" for folder, found in differences.items()]
    advice = f"Name the one to go on with as exp_name, or leave out {option('resume')} to start a new run."
    raise InputError("\n".join(["No run has this very config. The candidates are:", *lines, advice]))


def _is_circumstance(change: Change) -> bool:
    is_about_reading = change.is_under("data.encoding", "data.quoting") and os.sep in change.key  # of one file, by path
    is_listed = is_under(without_indices(change.key.split(".")), *_CIRCUMSTANCES)
    return is_listed or is_about_reading or _has_moved(change.old, change.new)


def _has_moved(old: Any, new: Any) -> bool:
    """Whether two paths look like one file of a project that was moved or copied. Its content is compared later."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(a == b or _has_moved(a, b) for a, b in zip(old, new, strict=True))
    if not (isinstance(old, str) and isinstance(new, str) and os.path.isabs(old) and os.path.isabs(new)):
        return False
    before, now, here = Path(old), Path(new), Path.cwd()
    if now.is_relative_to(here) and not before.is_relative_to(here):
        place = now.relative_to(here).parts
        return before.parts[-len(place) :] == place
    return before.name == now.name and not before.parent.exists()


def changed_settings(folder: Path, cfg: RunConfig) -> list[Change]:
    with migration.quietly():
        stored = storable(migrate_config(RunFolder(folder).read_config(), folder))
    return [change for change in diff_configs(stored, storable(as_dict(cfg)), cfg) if change.key != "exp_name"]


def _saved_rows(folder: Path) -> int | None:
    from ding_rlhf.run.checkpoint import Checkpoint, trained_rows

    for checkpoint in reversed(Checkpoint.all_in(folder / "ckpt")):
        with contextlib.suppress(OSError, InputError):  # a damaged checkpoint is named when it is loaded
            return trained_rows(checkpoint.state())
    return None


def check_resume(
    folder: Path, stage: str, cfg: RunConfig, parts: Mapping[str, Fingerprint], rows: int, allow_changes: bool
) -> list[ResumeChange]:
    """Return all that has changed since the run was saved, and refuse what cannot hold or is not known to be meant.

    The count of training `rows` stands in for their digest where the run has kept none.
    """
    if not RunFolder(folder).has_config() or not RunFolder(folder).checkpoint_paths():
        return []
    if (its_stage := RunFolder(folder).stage()) != stage:
        raise InputError(f"{folder} holds a run of another stage ({its_stage}). Choose another exp_name.")
    identity = Identity.read(folder)
    found = list(classify_changes(changed_settings(folder, cfg), identity.parts if identity else {}, parts, cfg))
    if identity is None and (before := _saved_rows(folder)) not in (None, rows):
        text = f"changes the training data from {before} rows to {rows}"
        found.append(ResumeChange("data.train", text, Verdict.IF_MEANT, new_scale=True))
    if refused := [change.text for change in found if change.verdict is Verdict.NEVER]:
        raise InputError(f"The run in {folder} {'; it '.join(refused)}. Undo the change, or choose another exp_name.")
    if (doubtful := [change.text for change in found if change.verdict is Verdict.IF_MEANT]) and not allow_changes:
        lines = [f"The run in {folder} would not go on as it began. This resume", *(f"  {text}" for text in doubtful)]
        raise InputError("\n".join([*lines, f"Undo that, or, if it is meant, add {option('allow_changes')}."]))
    return found


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRecord:
    """Making one refuses a resume that must not go on. Nothing is written until `write`."""

    identity: Identity
    changes: list[ResumeChange]
    goes_on: bool  # False for a new run
    migration: list[ResumeChange]  # what differs for a run of an earlier release, whatever the user does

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
        identity = Identity(dict(parts), template_time(folder) or template_clock.now(), scale)
        is_migrated_now = before is None and RunFolder(folder).has_config() and RunFolder(folder).began_in_format_1()
        return cls(identity, found, goes_on=True, migration=_migration(folder, cfg, found) if is_migrated_now else [])

    def announce(self) -> None:
        for change in self.migration:
            log.info("The run began under an earlier release. It %s.", change.text)
        for change in self.changes:
            log.warning("The resumed run %s%s.", change.text, ", as is allowed" * (change.verdict is Verdict.IF_MEANT))

    def write(self, folder: Path, stage: str, config: Mapping[str, Any], iteration: int) -> None:
        # In this order, a kill in between can repeat a change's row, but never lose it or its new scale.
        if self.goes_on:
            _record_changes(folder, iteration, [*self.migration, *self.changes])
            self.identity.write(folder)
        RunFolder(folder).write_config(stage, config, self.goes_on)
        if not self.goes_on:
            self.identity.write(folder)


def _migration(folder: Path, cfg: RunConfig, by_user: list[ResumeChange]) -> list[ResumeChange]:
    found = diff_configs(storable(RunFolder(folder).read_config()), storable(as_dict(cfg)), cfg)
    others = {"exp_name", *(change.key for change in by_user)}
    texts = {c.key: f"has {c.key}: {c.new} written into its config" for c in found if c.key not in others}
    return [
        ResumeChange("format_version", "kept no record of its data and code, so they count as they are now"),
        *(ResumeChange(key, text) for key, text in texts.items()),
        *(ResumeChange("correction", f"goes on with a correction: {text}") for text in migration.corrections(cfg)),
    ]


_NOTICEABLE = 1.05


def learning_rate_warning(folder: Path, learn: Any, done: int, total: int) -> str | None:
    """A warning, if the rate would rise after iteration `done` now that the run is to last `total` iterations."""
    if learn.lr_schedule == "constant" or not learn.warmup_iters <= done < total:
        return None
    before = _rate_at(folder / "metrics.jsonl", done)
    after = learn.learning_rate * rate_factor(learn.lr_schedule, done + 1, total, learn.warmup_iters)
    if not before or after < before * _NOTICEABLE:
        return None
    rates = {key: getattr(learn, key, None) for key in ("learning_rate", "critic_learning_rate")}
    overrides = " ".join(f"learn.{key}={rate * before / after:.3g}" for key, rate in rates.items() if rate)
    return (
        f"The {learn.lr_schedule} schedule now spans {total} iterations, so the learning rate jumps from {before:.3g} "
        f"to {after:.3g} ({after / before:.1f} times) at iteration {done + 1}. To decay from {before:.3g} instead, "
        f"resume from iteration {done} with {overrides}"
    )


def _rate_at(metrics: Path, iteration: int) -> float | None:
    """The rate of the last update up to that iteration."""
    rate = None
    with contextlib.suppress(OSError), metrics.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if (row := json.loads(line))["iter"] <= iteration:
                    rate = float(row["learn/rate"])
    return rate


def _record_changes(folder: Path, iteration: int, found: list[ResumeChange]) -> None:
    if not found:
        return
    file = RunFolder(folder).changes
    when = {"iter": iteration, "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds")}
    rows = [when | {"key": one.key, "change": one.text, "new_scale": one.new_scale} for one in found]
    earlier = file.read_text(encoding="utf-8") if file.exists() else ""
    write_file(file, earlier + "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
