"""Which run a resume means, the config that it goes on with, and what has changed since the run was saved."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ding_rlhf.advice import option
from ding_rlhf.config.layers import as_dict, section_of
from ding_rlhf.config.presets import with_preset
from ding_rlhf.config.schema import RunConfig
from ding_rlhf.config.stored import python_name, storable
from ding_rlhf.config.validation import without_indices
from ding_rlhf.errors import InputError
from ding_rlhf.run import folder as run_folder
from ding_rlhf.run import migration
from ding_rlhf.run.change_rules import HOW_REWARDS_RUN, JudgedChange, Verdict, judged
from ding_rlhf.run.config_changes import Change, changes, is_under
from ding_rlhf.run.fingerprints import Fingerprint
from ding_rlhf.run.identity import Identity

_Config = TypeVar("_Config", bound=RunConfig)
Check = Callable[[dict[str, Any]], _Config]

# A run that differs in one of these is another job, which a resume with no exp_name does not mean.
_JOB_KEYS = ("seed", "algorithm", "model.actor", "model.base", "data.train", "reward")
# A run that differs in only these is the same experiment, carried further or run on another machine.
_CIRCUMSTANCES = (
    *("max_iter", "max_epochs", "checkpoint", "log", "distributed", "sampler"),
    *("model.token_budget", "model.gradient_checkpointing", *HOW_REWARDS_RUN),
)


def run_config(given: dict[str, Any], check: Check[_Config], stem: str, resume: bool, allow_changes: bool) -> _Config:
    """Return the config that `check` makes of the user's settings. At a resume, its `exp_name` names the run.

    With no `exp_name`, the run is one of runs/<stem>-<n>. If none is of this job, a new one begins.
    """
    if not resume:
        if allow_changes:
            raise InputError(
                f"{option('allow_changes')} is for a run that goes on. Add {option('resume')}, or leave it out."
            )
        return check(given)
    given = with_objects_of_preset(given)
    if place := _left_in_python(given):
        raise InputError(
            f"The run's {place} was given from Python, so its folder does not hold it. Resume from the script or the "
            f"config file that began the run, with {option('resume')}."
        )
    if isinstance(name := given.get("exp_name"), str | os.PathLike) and name:
        return check(as_it_began(given, Path(name).expanduser()))
    return _chosen(given, check, stem, allow_changes)


def with_objects_of_preset(stored: dict[str, Any]) -> dict[str, Any]:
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
    return dict(filled(stored, with_preset({"algorithm": stored["algorithm"]})))


def _left_in_python(value: Any, key: str = "") -> str | None:
    """The first key whose value is only the name of an object."""
    if isinstance(value, dict | list) and not key.startswith("data."):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_left_in_python(item, f"{key}.{name}".lstrip(".")) for name, item in items)), None)
    return key if python_name(value) else None


def as_it_began(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return `given`, migrated if the run in `folder` began under an earlier release."""
    if not run_folder.is_described(folder) or not run_folder.began_in_format_1(folder):
        return given
    stage = run_folder.stage_of(folder)
    if ("actor" in section_of(given, "model")) != (stage == "rl"):  # `check_resume` will name the run's stage
        return given
    return migration.migrated(given, run_folder.stored_config(folder), stage)


def _chosen(given: dict[str, Any], check: Check[_Config], stem: str, allow_changes: bool) -> _Config:
    """The run with this very config, or else the only one that differs in no more than its circumstances."""
    differences = {}
    for folder in filter(run_folder.is_described, run_folder.numbered_folders(stem)):
        # A damaged folder is no candidate, and a bad config is refused below.
        with contextlib.suppress(InputError), migration.quietly():
            cfg = check(as_it_began(given, folder) | {"exp_name": str(folder)})
            found = changed_settings(folder, cfg)
            if allow_changes or all(_is_circumstance(c) or not c.is_under(*_JOB_KEYS) for c in found):
                differences[folder] = found
    if not differences:
        return check(given)
    same = [folder for folder, found in differences.items() if not found]
    near = [folder for folder, found in differences.items() if all(map(_is_circumstance, found))]
    if same or len(near) == 1:
        folder = (same or near)[-1]
        return check(as_it_began(given, folder) | {"exp_name": str(folder)})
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
        stored = storable(as_it_began(run_folder.stored_config(folder), folder))
    return [change for change in changes(stored, storable(as_dict(cfg)), cfg) if change.key != "exp_name"]


def _saved_rows(folder: Path) -> int | None:
    from ding_rlhf.run.checkpoint import Checkpoint, trained_rows

    for checkpoint in reversed(Checkpoint.all_in(folder / "ckpt")):
        with contextlib.suppress(OSError, InputError):  # a damaged checkpoint is named when it is loaded
            return trained_rows(checkpoint.state())
    return None


def check_resume(
    folder: Path, stage: str, cfg: RunConfig, parts: Mapping[str, Fingerprint], rows: int, allow_changes: bool
) -> list[JudgedChange]:
    """Return all that has changed since the run was saved, and refuse what cannot hold or is not known to be meant.

    The count of training `rows` stands in for their digest where the run has kept none.
    """
    if not run_folder.is_described(folder) or not run_folder.has_checkpoint(folder):
        return []
    if (its_stage := run_folder.stage_of(folder)) != stage:
        raise InputError(f"{folder} holds a run of another stage ({its_stage}). Choose another exp_name.")
    identity = Identity.read(folder)
    found = list(judged(changed_settings(folder, cfg), identity.parts if identity else {}, parts, cfg))
    if identity is None and (before := _saved_rows(folder)) not in (None, rows):
        text = f"changes the training data from {before} rows to {rows}"
        found.append(JudgedChange("data.train", text, Verdict.IF_MEANT, new_scale=True))
    if refused := [change.text for change in found if change.verdict is Verdict.NEVER]:
        raise InputError(f"The run in {folder} {'; it '.join(refused)}. Undo the change, or choose another exp_name.")
    if (doubtful := [change.text for change in found if change.verdict is Verdict.IF_MEANT]) and not allow_changes:
        lines = [f"The run in {folder} would not go on as it began. This resume", *(f"  {text}" for text in doubtful)]
        raise InputError("\n".join([*lines, f"Undo that, or, if it is meant, add {option('allow_changes')}."]))
    return found
