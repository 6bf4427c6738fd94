"""best/selection.json: why that model is the best."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ding_rlhf.atomic_files import write_file

UNTRAINED = "is the untrained model: no later evaluation scored higher than the one before training."


@dataclass(frozen=True)
class Selection:
    iteration: int | None
    value: float | None  # higher is better
    scale: str  # changes with the reward and the evaluation

    @classmethod
    def read(cls, folder: Path) -> Selection | None:
        """None where the file is missing or damaged. A resume then scores the model again."""
        try:
            return cls(**json.loads((folder / "selection.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_file(folder / "selection.json", json.dumps(asdict(self), indent=1) + "\n")
