"""What a task does, downloads and needs, read from its config without running any of its code."""

from __future__ import annotations

import importlib.metadata
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_rlhf.config.layers import load_layer, section_of
from ding_rlhf.config.schema import RLConfig, as_list, as_section
from ding_rlhf.data.containers import is_hub_id
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.tasks.finding import task_folder, task_publisher

_NEEDS = "Needs:"


@dataclass(frozen=True)
class TaskSummary:
    """What `ding-rlhf tasks` shows of a task."""

    purpose: str  # the config's opening comment
    publisher: str | None  # None for a built-in task
    downloads: list[str]  # hub ids of models and datasets
    packages: list[str]  # optional packages that the task needs

    @property
    def missing(self) -> list[str]:
        """The needed packages that are not installed."""
        return [name for name in self.packages if not any(importlib.metadata.distributions(name=name))]


def summarise_task(name: str) -> TaskSummary:
    """Return the summary of the task with this name."""
    file = task_folder(name) / "config.yaml"
    comment, config = _opening_comment(file), load_layer(file, RLConfig)
    purpose = " ".join(itertools.takewhile(lambda line: line and not line.startswith(_NEEDS), comment))
    return TaskSummary(purpose, task_publisher(name), _downloads(config, file.parent), _packages(config, comment))


def _opening_comment(file: Path) -> list[str]:
    lines = read_text(file).removeprefix("---").lstrip().splitlines()
    return [line.lstrip("#").strip() for line in itertools.takewhile(lambda line: line.startswith("#"), lines)]


def _items(*settings: Any) -> list[Any]:
    """Return the items of settings that each hold one value or a list."""
    return [item for setting in settings for item in as_list(setting) or ()]


def _downloads(config: dict[str, Any], folder: Path) -> list[str]:
    """Return the hub ids of the models and datasets that a config names."""
    model, data = section_of(config, "model"), section_of(config, "data")
    parts = _items(config.get("reward"), section_of(config, "eval").get("reward"))
    local = [part for part in parts if isinstance(part, dict) and not part.get("url")]
    models = [model.get("actor"), model.get("critic"), *(part.get("model") or part.get("judge") for part in local)]
    sources = [value for value in _items(*map(data.get, ("train", "eval", "ptx"))) if isinstance(value, str)]
    found = [
        *(value for value in models if isinstance(value, str) and value != "shared" and not Path(value).is_absolute()),
        *(re.split("[:#]", value)[0] for value in sources if is_hub_id(value, folder)),
    ]
    return list(dict.fromkeys(found))


def _packages(config: dict[str, Any], comment: list[str]) -> list[str]:
    """Return the packages that the config's keys imply, and those on a "Needs:" line of its comment."""
    stated = " ".join(line.removeprefix(_NEEDS) for line in comment if line.startswith(_NEEDS))
    sampler, distributed, logging = (section_of(config, name) for name in ("sampler", "distributed", "log"))
    is_needed = {
        "peft": as_section(section_of(config, "model").get("lora")) is not None,
        "mcp": section_of(config, "env").get("mcp"),
        "gguf": sampler.get("server") == "llama_cpp" and sampler.get("weights"),
        "deepspeed": distributed.get("zero_stage")
        or distributed.get("deepspeed_config")
        or distributed.get("frozen") in ("shard", "offload"),
        "tensorboard": logging.get("tensorboard"),
        "wandb": as_section(logging.get("wandb")) is not None,
    }
    return sorted({*re.findall(r"\w[\w.-]*", stated), *filter(is_needed.get, is_needed)})
