"""The optional packages, and what to say when one is missing."""

from __future__ import annotations

import importlib.util
import shlex
import sys

from ding_rlhf.errors import InputError

# As in pyproject.toml. Each package is imported under its own name.
REQUIREMENTS = {
    "deepspeed": ["deepspeed>=0.20.3"],
    "gguf": ["gguf"],
    "mcp": ["mcp>=2"],
    "peft": ["peft>=0.18"],
    "search": ["mcp>=2", "bm25s"],
    "tensorboard": ["tensorboard"],
    "wandb": ["wandb>=0.32"],
}


def require_extra(extra: str, feature: str) -> None:
    """Refuse `feature` unless the packages of `extra` are installed. This imports none of them.

    The command names the packages and not `ding_rlhf[extra]`, so it works wherever ding_rlhf came from.
    """
    names = [requirement.partition(">=")[0] for requirement in REQUIREMENTS[extra]]
    if missing := [name for name in names if not _is_installed(name)]:
        raise InputError(
            f"{feature} needs {' and '.join(missing)}, from the '{extra}' extra. "
            f"Run: pip install {shlex.join(REQUIREMENTS[extra])}"
        )


def _is_installed(module: str) -> bool:
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return False
    except ValueError:  # imported already, and without a spec
        return module in sys.modules
    # A bare folder of that name, such as the wandb/ that wandb leaves behind, passes for a package but has no origin.
    return spec is not None and spec.origin is not None
