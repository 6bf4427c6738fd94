"""What is to be evaluated: from a run, a checkpoint, a model of a run, a task or a config."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ding_rlhf
from ding_rlhf.bonus import run_folder
from ding_rlhf.bonus.config import as_dict, as_layer, merged, overridden
from ding_rlhf.bonus.presets import with_preset
from ding_rlhf.bonus.schema import RLConfig
from ding_rlhf.bonus.stored_config import python_name, storable
from ding_rlhf.bonus.tasks import task_config, task_names
from ding_rlhf.bonus.validation import validate
from ding_rlhf.errors import InputError, suggestion

_PROGRESS_VERSION = 1
_HASHED_BYTES = 2**20  # a larger file is known by its size and time
_ONLY_ROWS = (None, "list", "tuple", "dict", "Dataset", "DatasetDict", "PromptSet", "ChatEnv")  # as data.train
_NO_EFFECT = ("exp_name", "distributed", "eval.n_prompts", "eval.pass_score", "eval.max_rows", "eval.freq")
_TRANSPORT = tuple(f"sampler.{key}" for key in ("concurrency", "retries", "timeout", "patience", "api_key_env"))


@dataclass(frozen=True)
class Subject:
    config: dict[str, Any]  # with nothing that only training needs
    run: Path | None  # that the config came from
    checkpoint: Path | None  # `model.actor` is then its description, which has no weights
    env: Any = None  # built in Python

    @property
    def name(self) -> str:
        return str(self.checkpoint or self.config["model"]["actor"])

    def fingerprint(self) -> str:
        """Changes with whatever decides an answer or its score, but for the rows: settings, weights and code."""
        traits = [_PROGRESS_VERSION, ding_rlhf.__version__, self.checkpoint and _content(self.checkpoint)]
        for key, value in _leaves(self.config):
            if key.startswith("data."):
                traits.append((key, storable(value, key)))
            elif not key.startswith(_NO_EFFECT + _TRANSPORT):
                traits.append((key, storable(value), _behind(value)))
        return hashlib.sha256(json.dumps(traits).encode()).hexdigest()[:24]


def find_subject(source: Any, changes: Any, env: Any = None) -> Subject:
    run = checkpoint = None
    if isinstance(source, str | os.PathLike) and (run := run_of(Path(source).expanduser())):
        config, weights = _config_of(run), weights_in(Path(source).expanduser(), run)
        checkpoint = weights if is_checkpoint(weights) else None
        actor = str(weights / "description" if checkpoint else weights)
        config.pop("sampler", None)  # those servers may be gone, or busy with the run itself
        config = merged(config, {"exp_name": str(run), "model": {"actor": actor}})
    else:
        config = as_layer(_config_file(source) if isinstance(source, str | os.PathLike) else source, RLConfig)
    config = _for_evaluation(with_changes(config, changes), env)
    return Subject(config, run, checkpoint if checkpoint and config["model"]["actor"] == actor else None, env)


def with_changes(config: Mapping[str, Any], changes: Any) -> dict[str, Any]:
    """`changes` is a config to go on top, or a list of `key=value`."""
    if isinstance(changes, Sequence) and not isinstance(changes, str):
        return overridden(config, changes, RLConfig)
    return merged(config, as_layer(changes, RLConfig))


def is_checkpoint(path: Path) -> bool:
    return (path / "manifest.json").is_file()


def run_of(path: Path) -> Path | None:
    if not path.is_dir():
        return None
    path = Path(os.path.abspath(path))
    if is_checkpoint(path):
        path = path.parent.parent
    elif (path / "config.json").is_file() or path.name == "ckpt":
        path = path.parent
    return path if (path / "versions.json").is_file() else None


def _config_of(run: Path) -> dict[str, Any]:
    if (stage := run_folder.stage_of(run)) != "rl":
        raise InputError(
            f"{run} is a run of another stage ({stage}), so it names no reward. Evaluate a config that does, with "
            f"model.actor={run / 'model'}"
        )
    return as_layer(run / "config.yaml", RLConfig)


def weights_in(given: Path, run: Path) -> Path:
    """A run stands for its latest weights: its final model, unless it was trained on after that."""
    given = Path(os.path.abspath(given))
    if given not in (run, run / "ckpt"):
        return given
    manifests = sorted(run.glob("ckpt/iter_*/manifest.json"), key=lambda file: (len(str(file)), file))[-1:]
    models = list(run.glob("model/config.json")) if given == run else []
    if not manifests + models:
        raise InputError(f"{given} holds no trained model or checkpoint yet.")
    return max(models + manifests, key=lambda file: file.stat().st_mtime_ns).parent


def is_task(source: str) -> bool:
    """Whether a command's argument names a ready task. A file or a run of that name comes first."""
    if source in task_names():
        return not Path(source).is_file() and not Path(source, "versions.json").exists()
    if not Path(source).expanduser().exists() and not Path(source).suffix:
        raise InputError(
            f"'{source}' is neither a config file nor a task, nor a run. {suggestion(source, task_names())}"
        )
    return False


def _config_file(source: str | os.PathLike[str]) -> Path:
    path = task_config(os.fspath(source)) if is_task(os.fspath(source)) else Path(source).expanduser()
    if path.is_dir() and not (path / "config.yaml").is_file():
        model = path / "model" if (path / "model").is_dir() else path  # as a hand-written list leaves it
        hint = "model.actor=" + ("FOLDER, after `ding-rlhf export`" if is_checkpoint(path) else str(model))
        raise InputError(f"{path} is not part of a run, so it names no data or reward. Evaluate a config, with {hint}")
    return path / "config.yaml" if path.is_dir() else path


def _for_evaluation(given: dict[str, Any], env: Any) -> dict[str, Any]:
    """The evaluation's data and reward stand in for training's, which need not be there."""
    data, section = (found if isinstance(found := given.get(key), dict) else {} for key in ("data", "eval"))
    if env is None and (name := python_name(data.get("train"))) not in _ONLY_ROWS:
        raise InputError(
            f"The run was trained on a {name} given from Python, which is not stored. Pass it to `evaluate` as env, or "
            "name data.train and the `env` section."
        )
    rows = data.get("eval") if env is None else env
    stand_ins = {"data": {"train": rows}} if rows is not None else {}
    stand_ins |= {"reward": section["reward"]} if section.get("reward") else {}
    config = as_dict(validate(with_preset(merged(given, stand_ins)), RLConfig))
    config["distributed"] = {"timeout": config["distributed"]["timeout"]}
    for key in ("algorithm", "learn", "middleware", "checkpoint", "log", "max_iter", "max_epochs"):
        del config[key]
    unused = {"model": {"critic": "shared", "lora": None}, "data": {"ptx": None}, "eval": {"reward": None}}
    config = merged(config, unused)
    for key, value in _leaves(config):
        if python_name(value):
            raise InputError(f"The run's {key} was given from Python, so it is not stored. Give it again.")
    return config


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list) and not key.startswith("data."):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def _behind(value: Any) -> Any:
    """The files that a setting names, or the code of an object from Python."""
    if isinstance(value, str):
        path = value.rpartition(":")[0] if ".py:" in value else value
        return _content(Path(path)) if os.path.isabs(path) and os.path.exists(path) else None
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(value if inspect.isroutine(value) else type(value))
    return None


def _content(path: Path) -> list[Any]:
    """Of a file, a model's folder or a checkpoint. In any other folder only the code counts: it may hold logs."""
    found: list[Any] = []
    is_model = any((path / name).exists() for name in ("config.json", "adapter_config.json")) or is_checkpoint(path)
    with contextlib.suppress(OSError):  # whoever needs an unreadable file will say so
        for file in filter(Path.is_file, sorted(path.glob("*" if is_model else "*.py")) if path.is_dir() else [path]):
            stat = file.stat()
            mark = hashlib.sha256(file.read_bytes()).hexdigest() if stat.st_size <= _HASHED_BYTES else stat.st_mtime_ns
            found.append((file.name, stat.st_size, mark))
    return found
