"""Finding ready tasks: those in dizoo/, and those that other packages publish through an entry point."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path

from ding_rlhf.errors import InputError, describe, suggestion

log = logging.getLogger(__name__)
ENTRY_POINTS = "ding_rlhf.tasks"
# Found by path, because DI-engine's own `dizoo` package hides ours from `import` when it lies elsewhere.
_BUILT_IN = Path(__file__).parents[2] / "dizoo"


def task_names() -> list[str]:
    """Return the names of all tasks, sorted."""
    return sorted({*_built_in(), *_published()})


def task_config(name: str) -> Path:
    """Return the path of a task's config.yaml."""
    config, local = task_folder(name) / "config.yaml", Path(name, "config.yaml")
    if local.is_file() and not local.samefile(config):
        _warn_once(f"'{name}' means the ready task, not the folder here. For that, give {local}.")
    return config


def task_folder(name: str) -> Path:
    """Return a task's folder, or raise `InputError` if there is no such task."""
    if name in _built_in():
        return _BUILT_IN / name
    entry = _published().get(name)
    if entry is None:
        raise InputError(f"There is no task named '{name}'. {suggestion(name, task_names())}")
    package = entry.value.partition(":")[0].strip()
    try:
        folder = next((folder for folder in _package_folders(package) if (folder / "config.yaml").is_file()), None)
    except (Exception, SystemExit) as error:  # a package can raise anything when it is imported
        raise InputError(f"The task '{name}' cannot be loaded ({describe(error)}).") from error
    if folder is None:
        raise InputError(f"The task '{name}' points to '{package}', which is not a package with a config.yaml.")
    return folder


def task_publisher(name: str) -> str | None:
    """Return the name of the package that publishes a task, or None for a built-in task."""
    package = None if name in _built_in() else _published()[name].dist
    return None if package is None else package.name


def _built_in() -> list[str]:
    return [config.parent.name for config in _BUILT_IN.glob("*/config.yaml")]


def _published() -> dict[str, importlib.metadata.EntryPoint]:
    """Return other packages' tasks. Each package is read alone, since one bad file makes `entry_points()` fail."""
    found: dict[str, importlib.metadata.EntryPoint] = {}
    for package in importlib.metadata.distributions():
        try:
            entries = package.entry_points.select(group=ENTRY_POINTS)
        except (OSError, ValueError, TypeError) as error:
            _warn_once(f"The entry points of {package.name} cannot be read ({describe(error)}).")
            continue
        for entry in entries:
            if entry.name in _built_in() or found.setdefault(entry.name, entry).value != entry.value:
                _warn_once(f"The task '{entry.name}' of {package.name} is hidden by another of that name.")
    return found


def _package_folders(package: str) -> Iterator[Path]:
    """Yield the folders that may hold a package, trying first without importing its parents, which can be slow."""
    top, *inner = package.split(".")
    for name, below in ((top, inner), (package, [])):
        spec = importlib.util.find_spec(name)
        yield from (Path(folder, *below) for folder in (spec and spec.submodule_search_locations) or ())


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def is_task(source: str) -> bool:
    """Return whether an argument names a ready task. A file or run of that name wins, and an unknown name raises."""
    if source in task_names():
        return not Path(source).is_file() and not Path(source, "versions.json").exists()
    if not Path(source).expanduser().exists() and not Path(source).suffix:
        raise InputError(
            f"'{source}' is neither a config file nor a task, nor a run. {suggestion(source, task_names())}"
        )
    return False
