"""What is to be evaluated: from a run, a checkpoint, a model of a run, a task or a config."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ding_rlhf
from ding_rlhf.config.layers import apply_overrides, as_dict, load_layer, merge, section_of
from ding_rlhf.config.presets import apply_preset
from ding_rlhf.config.schema import DistributedSection, RLConfig
from ding_rlhf.config.secret_references import waive_secrets
from ding_rlhf.config.stored import python_name, storable
from ding_rlhf.config.validation import validate
from ding_rlhf.errors import InputError
from ding_rlhf.run import fingerprints, migration
from ding_rlhf.run.changes import is_under
from ding_rlhf.run.folder import RunFolder, is_checkpoint, run_of, weights_in
from ding_rlhf.run.identity import fingerprint_config
from ding_rlhf.run.migration import migrate_config
from ding_rlhf.run.resume import restore_preset_objects
from ding_rlhf.tasks.finding import is_task, task_config

_PROGRESS_VERSION = 2
_ONLY_FOR_TRAINING = (
    *("learn", "middleware", "checkpoint", "log", "max_iter", "max_epochs", "overlap"),
    *("model.critic", "model.lora", "model.gradient_checkpointing", "data.ptx", "data.shuffle"),
    *("collect.answers_per_question", "eval.freq", "eval.stop_value"),
    *(f"distributed.{key}" for key in DistributedSection.model_fields if key != "timeout"),
)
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
        weights = self.checkpoint or Path(self.config["model"]["actor"])
        settings = [leaf for leaf in _leaves(storable(self.config)) if not leaf[0].startswith(_NO_EFFECT + _TRANSPORT)]
        content = {key: part.meaning for key, part in fingerprint_config(validate(self.config, RLConfig), {}).items()}
        traits = [_PROGRESS_VERSION, ding_rlhf.__version__, settings, content]
        return fingerprints.digest([*traits, fingerprints.of_model(weights).meaning if weights.is_dir() else None])


def find_subject(source: Any, changes: Any, env: Any = None) -> Subject:
    run = checkpoint = None
    if isinstance(source, str | os.PathLike) and (run := run_of(Path(source).expanduser())):
        config, weights = _config_of(run), weights_in(Path(source).expanduser(), run)
        checkpoint = weights if is_checkpoint(weights) else None
        actor = str(weights / "description" if checkpoint else weights)
        config.pop("sampler", None)  # those servers may be gone, or busy with the run itself
        config = merge(config, {"exp_name": str(run), "model": {"actor": actor}})
    else:
        config = load_layer(_config_file(source) if isinstance(source, str | os.PathLike) else source, RLConfig)
    changed = with_changes(config, changes)
    if _has_other_rows(config, changed):
        changed = with_changes(merge(config, {"eval": {"max_rows": None}}), changes)  # the limit was for other rows
    prepared = _for_evaluation(changed, env)
    _refuse_ignored_keys(config, changed)
    return Subject(prepared, run, checkpoint if checkpoint and prepared["model"]["actor"] == actor else None, env)


def _has_other_rows(base: Mapping[str, Any], changed: Mapping[str, Any]) -> bool:
    before, after = (section_of(storable(config), "data").get("eval") for config in (base, changed))
    return bool(before != after)


def _refuse_ignored_keys(base: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
    """A config may hold what only training reads, but a key that is given to this evaluation must act."""
    whole, before = apply_preset(changed), dict(_leaves(storable(base)))
    given = [key for key, value in _leaves(storable(changed)) if key not in before or before[key] != value]
    evaluation = section_of(whole, "eval")
    for key in given:
        if is_under(key, *_ONLY_FOR_TRAINING):
            advice = " Use eval.n_samples." if key == "collect.answers_per_question" else ""
            raise InputError(f"{key} would have no effect: only training reads it.{advice}")
        name = "reward" if is_under(key, "reward") else key.removeprefix("collect.")
        if is_under(key, "reward", "collect") and evaluation.get(name) is not None:
            raise InputError(f"{key} would have no effect: evaluation has its own. Set eval.{name}.")
        if key in ("data.train", "data.held_out") and section_of(whole, "data").get("eval") is not None:
            raise InputError(f"{key} would have no effect: the prompts come from data.eval. Set that, or make it null.")


def with_changes(config: Mapping[str, Any], changes: Any) -> dict[str, Any]:
    """`changes` is a config to go on top, or a list of `key=value`."""
    if isinstance(changes, Sequence) and not isinstance(changes, str):
        return apply_overrides(config, changes, RLConfig)
    return merge(config, load_layer(changes, RLConfig))


def _config_of(run: Path) -> dict[str, Any]:
    if (stage := RunFolder(run).stage()) != "rl":
        raise InputError(
            f"{run} is a run of another stage ({stage}), so it names no reward. Evaluate a config that does, with "
            f"model.actor={run / 'model'}"
        )
    with migration.mute_migration_log():
        return migrate_config(restore_preset_objects(load_layer(run / "config.yaml", RLConfig)), run)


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
    whole = apply_preset(merge(given, stand_ins))
    if section_of(whole, "collect").get("top_k") == 1:  # only training refuses greedy decoding
        whole["collect"] = {key: value for key, value in whole["collect"].items() if key != "top_k"}
        if section_of(whole, "eval").get("top_k") is None:
            whole = merge(whole, {"eval": {"top_k": 1}})
    config = as_dict(validate(waive_secrets(whole, "middleware"), RLConfig))
    config["distributed"] = {"timeout": config["distributed"]["timeout"]}
    for key in ("algorithm", "learn", "middleware", "checkpoint", "log", "max_iter", "max_epochs"):
        del config[key]
    unused = {"model": {"critic": "shared", "lora": None}, "data": {"ptx": None}, "eval": {"reward": None}}
    config = merge(config, unused)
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
