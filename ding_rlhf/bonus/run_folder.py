"""Choosing and describing a run's folder."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import logging
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

import ding_rlhf
from ding_rlhf.bonus.config import as_dict
from ding_rlhf.bonus.config_changes import Change, changes
from ding_rlhf.bonus.config_files import parse_yaml
from ding_rlhf.bonus.stored_config import storable
from ding_rlhf.errors import InputError, describe
from ding_rlhf.framework.files import writable, write_file

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_FIXED_KEYS = ("seed", "algorithm")  # a change of model is caught by the checkpoint itself
_JOB_KEYS = ("model.actor", "model.base", "data.train", "reward")
_MEASURE_KEYS = ("eval.reward", "data.eval", "data.held_out", "learn.beta")  # and `reward`, without an `eval.reward`
_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "datasets", "deepspeed", "peft", "mcp")


def numbered_folder(stem: str, resumed: BaseModel | None) -> Path:
    """runs/<stem>-<n>: the latest with the `resumed` config's model, data and reward; or a new one, claimed at once."""
    while True:
        found = (re.fullmatch(rf"{re.escape(stem)}-(\d+)", path.name) for path in Path("runs").glob("*"))
        numbers = sorted((int(match[1]) for match in found if match), reverse=True)
        for number in numbers:
            if resumed and _is_same_job(Path("runs", f"{stem}-{number}"), resumed):
                return Path("runs", f"{stem}-{number}")
        latest = max(numbers, default=0)
        folder = Path("runs", f"{stem}-{latest + 1}")
        with writable(folder), contextlib.suppress(FileExistsError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            return folder
        if not folder.parent.is_dir():
            raise InputError("Cannot make a run folder in 'runs', which is a file. Set exp_name.")


def likely_run(name: Path) -> str:
    """For the end of an error, where a task's or a run's name was given in place of the run's folder."""
    pattern = re.compile(rf"{re.escape(str(name))}(?:-(\d+))?")
    found = {int(match[1] or 0): path for path in Path("runs").glob("*") if (match := pattern.fullmatch(path.name))}
    return f" Did you mean {found[max(found)]}?" if found else ""


def _is_same_job(folder: Path, cfg: BaseModel) -> bool:
    try:
        return not any(change.is_under(*_FIXED_KEYS, *_JOB_KEYS) for change in _changes(folder, cfg))
    except InputError:
        return False


def refuse_to_overwrite(folder: Path, resume: bool) -> None:
    """A folder where a start failed before anything was logged is free to use again."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The run folder {folder} (exp_name) is a file.")
    ours = (folder / "versions.json").exists()
    names = ["metrics.jsonl", "rollouts.jsonl", "ckpt", "model", "best", "eval", *([] if ours else ["config.yaml"])]
    held = [name for name in names if _has_content(folder / name)]
    if held and not ours:
        raise InputError(f"{folder} already holds {held[0]}, which a run would overwrite. Choose another exp_name.")
    if held and not resume:
        raise InputError(f"{folder} already holds a run. Go on with it by --resume, or choose another exp_name.")


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"The config.yaml or versions.json in {folder} is damaged ({describe(error)}).") from error


def stage_of(folder: Path) -> str:
    with _reading(folder):
        versions = json.loads((folder / "versions.json").read_text(encoding="utf-8"))
        version, stage = int(versions["format_version"]), str(versions["stage"])
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later release, in format {version}. Upgrade ding_rlhf.")
    return stage


def _changes(folder: Path, cfg: BaseModel) -> list[Change]:
    with _reading(folder):
        stored = {**parse_yaml((folder / "config.yaml").read_text(encoding="utf-8"))}
    return [change for change in changes(stored, storable(as_dict(cfg)), cfg) if change.key != "exp_name"]


def check_resume(folder: Path, stage: str, cfg: BaseModel) -> None:
    """Say how the config differs from the run's, and refuse what cannot hold."""
    if not (folder / "config.yaml").exists() or not any(folder.glob("ckpt/iter_*")):
        return
    if (its_stage := stage_of(folder)) != stage:
        raise InputError(f"{folder} holds a run of another stage ({its_stage}). Choose another exp_name.")
    found = _changes(folder, cfg)
    if refused := [change for change in found if change.is_under(*_FIXED_KEYS, "model.lora")]:
        causes = "; it ".join(f"has {c.key}: {c.old}, and cannot be resumed with {c.new}" for c in refused)
        raise InputError(f"The run in {folder} {causes}. Undo the change, or choose another exp_name.")
    for change in found:
        log.warning("The resumed run %s.", change)
    measured_by = (*_MEASURE_KEYS, *([] if getattr(getattr(cfg, "eval", None), "reward", None) else ["reward"]))
    if any(change.is_under(*measured_by) for change in found) and (folder / "best").exists():
        log.warning(
            "Evaluations may now be on another scale, but are compared with the earlier ones: best/ is replaced "
            "only by a model that beats its old score, and a lower score may be warned of as a fall."
        )


def record(folder: Path, stage: str, config: Mapping[str, Any]) -> None:
    versions = {
        "format_version": FORMAT_VERSION,
        "stage": stage,
        "ding_rlhf": ding_rlhf.__version__,
        "python": platform.python_version(),
    }
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    write_file(folder / "versions.json", json.dumps(versions, indent=1) + "\n")
    write_file(folder / "config.yaml", yaml.safe_dump(storable(config), sort_keys=False, allow_unicode=True))
