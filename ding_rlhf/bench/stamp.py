"""What a result was measured on."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path

import ding_rlhf


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def commit(suite_file: Path) -> tuple[str | None, bool]:
    """Of this package's checkout, or else of the suite file's; and whether tracked files have changed since."""
    package = Path(ding_rlhf.__file__).parent
    folder = package if _git(package, "ls-files", "__init__.py") else suite_file.resolve().parent
    return _git(folder, "rev-parse", "HEAD"), bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    return {"ding_rlhf": ding_rlhf.__version__, "python": platform.python_version(), **libraries}


def machine() -> dict[str, str | int]:
    """No host name: two machines of one make compare, and a CI job's name changes every time."""
    import torch

    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "system": f"{platform.system()} {platform.machine()}",
    }
