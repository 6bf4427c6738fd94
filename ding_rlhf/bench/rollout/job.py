"""What is to be measured, from a task or a training config. Making a job needs no torch."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import field_validator, model_validator

import ding_rlhf
from ding_rlhf.bonus.envs import EnvFactory
from ding_rlhf.config.files import chat_options
from ding_rlhf.config.layers import apply_overrides, as_dict, load_layer
from ding_rlhf.config.presets import apply_preset
from ding_rlhf.config.schema import RLConfig
from ding_rlhf.config.secret_references import waive_secrets
from ding_rlhf.config.stored import storable
from ding_rlhf.config.validation import validate
from ding_rlhf.data import PromptSet
from ding_rlhf.errors import blaming
from ding_rlhf.run import fingerprints
from ding_rlhf.run.identity import fingerprint_config
from ding_rlhf.tasks.finding import is_task, task_config

if TYPE_CHECKING:
    from ding_rlhf.envs import ChatEnv
    from ding_rlhf.generation import LocalSampler, SamplingParams
    from ding_rlhf.generation.servers import ServerSampler

_MEASURED = {
    "": ("seed", "precision", "chat_template_kwargs", "system_prompt"),
    "model": ("actor", "path"),
    "data": ("prompt_key", "layout", "max_prompt_tokens", "overlong"),
    "sampler": ("server", "urls", "model", "concurrency"),
}


class _Config(RLConfig):
    """A training config's keys, without the rules that only training has."""

    @field_validator("reward", mode="wrap")
    @classmethod
    def _unless_the_env_rewards(cls, given: Any, check: Any, known: Any) -> Any:
        return [] if given in (None, []) else check(given)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.collect.min_new_tokens > self.collect.max_new_tokens:
            raise ValueError("collect.min_new_tokens must not pass collect.max_new_tokens")
        return self


class Job:
    def __init__(self, source: str, overrides: Sequence[str] = (), max_rows: int | None = None) -> None:
        given = apply_overrides(
            load_layer(task_config(source) if is_task(source) else source, RLConfig), overrides, RLConfig
        )
        cfg = validate(waive_secrets(apply_preset(given), "reward", "eval", "middleware"), _Config)
        self.cfg = cfg = cfg.model_copy(update={"data": cfg.data.model_copy(update={"shuffle": False})})
        self._chat, self._envs, self._max_rows = chat_options(cfg), EnvFactory(cfg, None), max_rows
        with blaming("data.train"):
            data = cfg.data
            prompts = PromptSet(data.train, data.prompt_key, data.layout, encoding=data.encoding, quoting=data.quoting)
        self.prompts = prompts.select(np.arange(max_rows)) if max_rows and max_rows < len(prompts) else prompts

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that must stay the same from one batch to the next, by the name that a user knows it by."""
        stored, found = storable(as_dict(self.cfg)), dict[str, Any]()
        for name, keys in (_MEASURED | {name: tuple(stored[name] or ()) for name in ("collect", "env")}).items():
            if section := stored[name] if name else stored:
                found |= {f"{name}.{key}".lstrip("."): section[key] for key in keys}
        found |= {"chat_template": storable(self._chat["chat_template"], "chat_template"), "--max-rows": self._max_rows}
        found["ding_rlhf's version"] = ding_rlhf.__version__
        rows = hashlib.sha256()
        for row in self.prompts:
            rows.update(json.dumps(row.columns, default=str).encode())
        found["the rows of data.train"] = rows.hexdigest()[:24]
        only_sampling = RLConfig.model_construct(model=self.cfg.model, data=self.cfg.data, env=self.cfg.env)
        for key, part in fingerprint_config(only_sampling, {}).items():
            if key.startswith("env"):
                found[f"the files of {key}"] = part.meaning
        if (actor := Path(self.cfg.model.actor)).is_dir():
            found["the files of model.actor"] = fingerprints.of_model(actor).meaning
        return json.loads(json.dumps(found))  # as it will be read back

    @functools.cached_property
    def env(self) -> ChatEnv:
        return self._envs.make(self.prompts, max_epochs=1)

    @functools.cached_property
    def params(self) -> SamplingParams:
        from ding_rlhf.generation import SamplingParams

        return SamplingParams(**self.cfg.collect.model_dump(exclude={"n_prompts", "answers_per_question"}))

    @functools.cached_property
    def sampler(self) -> LocalSampler | ServerSampler:
        from ding_rlhf.generation import LocalSampler

        cfg, options = self.cfg, {"trust_remote_code": self.cfg.model.trust_remote_code, **self._chat}
        if cfg.sampler is None:
            with blaming("model.actor"):
                return LocalSampler(cfg.model.actor, precision=cfg.precision, path=cfg.model.path, **options)
        from ding_rlhf.bonus.policy import server_sampler

        sampler = server_sampler(cfg)
        sampler.connect()
        return sampler
