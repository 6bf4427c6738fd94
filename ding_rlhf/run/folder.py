"""Choosing and describing a run's folder."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import ding_rlhf
from ding_rlhf.advice import option
from ding_rlhf.atomic_files import writable, write_file
from ding_rlhf.config.files import parse_yaml
from ding_rlhf.config.stored import storable
from ding_rlhf.errors import InputError, describe
from ding_rlhf.run.change_rules import JudgedChange

FORMAT_VERSION = 2
_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "datasets", "deepspeed", "peft", "mcp")


def numbered_folders(stem: str, parent: Path = Path("runs")) -> dict[Path, int]:
    """Each <parent>/<stem>-<n> with its number, oldest first."""
    found = {path: re.fullmatch(rf"{re.escape(stem)}-(\d+)", path.name) for path in parent.glob("*")}
    numbers = {path: int(match[1]) for path, match in found.items() if match}
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def numbered_folder(stem: str, parent: Path | None = None) -> Path:
    """A new <stem>-<n>, claimed at once. Its parent is runs/, unless another is given."""
    parent = parent or Path("runs")
    while True:
        folder = parent / f"{stem}-{max(numbered_folders(stem, parent).values(), default=0) + 1}"
        with writable(folder), contextlib.suppress(FileExistsError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            return folder
        if not folder.parent.is_dir():
            raise InputError(f"Cannot make a folder in '{parent}', which is a file. Set exp_name.")


def likely_run(name: Path) -> str:
    """For the end of an error, where a task's or a run's name was given in place of the run's folder."""
    pattern = re.compile(rf"{re.escape(str(name))}(?:-(\d+))?")
    found = {int(match[1] or 0): path for path in Path("runs").glob("*") if (match := pattern.fullmatch(path.name))}
    return f" Did you mean {found[max(found)]}?" if found else ""


def is_described(folder: Path) -> bool:
    return os.path.exists(folder / "versions.json") and os.path.exists(folder / "config.yaml")


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("ckpt/iter_*"))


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
        raise InputError(
            f"{folder} already holds a run. Go on with it by {option('resume')}, or choose another exp_name."
        )


def refuse_if_only_the_model_is_left(folder: Path) -> None:
    # A checkpoint whose renaming was cut off begins with a dot.
    if (folder / "model").exists() and not any(folder.glob("ckpt/*iter_*")):
        raise InputError(f"{folder} holds a finished run but no checkpoint, so it cannot be resumed.")


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"The config.yaml or versions.json in {folder} is damaged ({describe(error)}).") from error


def _versions(folder: Path) -> dict[str, Any]:
    with _reading(folder):
        versions = json.loads((folder / "versions.json").read_text(encoding="utf-8"))
        version, stage = int(versions["format_version"]), str(versions["stage"])
        began_in = int(versions.get("began_in_format", version))
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later release, in format {version}. Upgrade ding_rlhf.")
    return {"stage": stage, "began_in_format": began_in}


def stage_of(folder: Path) -> str:
    return str(_versions(folder)["stage"])


def began_in_format_1(folder: Path) -> bool:
    """Whether release 0.2.0 or an earlier one began the run."""
    return bool(_versions(folder)["began_in_format"] == 1)


def stored_config(folder: Path) -> dict[str, Any]:
    """As it is written, so with references in place of its secrets."""
    with _reading(folder):
        return {**parse_yaml((folder / "config.yaml").read_text(encoding="utf-8"))}


def record(folder: Path, stage: str, config: Mapping[str, Any], goes_on: bool = False) -> None:
    """Write versions.json and config.yaml. `goes_on` says that the run has been here before."""
    goes_on = goes_on and is_described(folder)
    versions = {
        "format_version": FORMAT_VERSION,
        "began_in_format": _versions(folder)["began_in_format"] if goes_on else FORMAT_VERSION,
        "stage": stage,
        "ding_rlhf": ding_rlhf.__version__,
        "python": platform.python_version(),
    }
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    write_file(folder / "versions.json", json.dumps(versions, indent=1) + "\n")
    first = folder / "config_first.yaml"
    if not goes_on:
        first.unlink(missing_ok=True)
        (folder / "changes.jsonl").unlink(missing_ok=True)
    elif not first.exists() and _as_yaml(before := stored_config(folder)) != _as_yaml(config):
        write_file(first, _as_yaml(before))
    write_file(folder / "config.yaml", _as_yaml(config))


def _as_yaml(config: Mapping[str, Any]) -> str:
    return yaml.safe_dump(storable(config), sort_keys=False, allow_unicode=True)


def record_changes(folder: Path, iteration: int, found: Sequence[JudgedChange]) -> None:
    """Add to changes.jsonl what a resume after `iteration` has changed."""
    if not found:
        return
    file = folder / "changes.jsonl"
    when = {"iter": iteration, "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds")}
    rows = [when | {"key": one.key, "change": one.text, "new_scale": one.new_scale} for one in found]
    earlier = file.read_text(encoding="utf-8") if file.exists() else ""
    write_file(file, earlier + "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
