from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_rlhf.bonus.agent import Agent, TrainingReturn
from ding_rlhf.bonus.envs import EnvFactory, open_env
from ding_rlhf.bonus.rewards import bound_concurrency, build_reward, check_reward_models, load_functions
from ding_rlhf.bonus.rl_inputs import adopted, model_section, split_prompts
from ding_rlhf.bonus.step_names import rl_step_names
from ding_rlhf.config.layers import as_dict, load_layer, merge
from ding_rlhf.config.presets import apply_lora_rate, apply_preset, load_parts
from ding_rlhf.config.schema import HELD_OUT_BESIDE_EVAL, RLConfig
from ding_rlhf.config.unused_settings import refuse_unused_settings, reset_superseded_settings
from ding_rlhf.config.validation import validate
from ding_rlhf.console import show_log
from ding_rlhf.data import ChatFormat, PromptSet
from ding_rlhf.data.layouts.row_set import RowSet, check_text_options_apply
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.framework import Middleware
from ding_rlhf.reward_model import WeightedReward
from ding_rlhf.run.resume import resolve_run_config
from ding_rlhf.tasks.finding import task_config

if TYPE_CHECKING:
    import torch

    from ding_rlhf.data import EpisodeBatch
    from ding_rlhf.envs import ChatEnv
    from ding_rlhf.policy import LanguagePolicy
    from ding_rlhf.preflight.memory import Job

log = logging.getLogger(__name__)
DEFAULT_ITERATIONS = 100


@dataclass(frozen=True)
class EvalReturn:
    eval_value: float
    eval_value_std: float
    episodes: EpisodeBatch
    also_trained: int = 0  # evaluated prompts that training uses too; 0 if the value is on held-out prompts


class PPOF(Agent):
    """RL from a config. `cfg`, a dict or a file, goes on top of the task named by `env_id`.

    `env` takes the place of `data.train`. `model`, a name, a loaded causal LM or a `LanguageVAC`, takes the place of
    `model.actor`. `policy_state_dict` gives the starting weights, which are then the reference too.
    """

    stage = "rl"
    part_names = ("policy", "env", "eval_env", "reward", "eval_reward", "cfg", "folder")
    cfg: RLConfig
    _trains = True

    def __init__(
        self,
        env_id: str | None = None,
        env: ChatEnv | None = None,
        seed: int | None = None,
        exp_name: str | os.PathLike[str] | None = None,
        model: Any = None,
        cfg: Any = None,
        policy_state_dict: Mapping[str, Any] | None = None,
        *,
        resume: bool = False,
        allow_changes: bool = False,
    ) -> None:
        if env is not None and not hasattr(env, "play"):
            raise InputError(
                f"env must be a ChatEnv, ToolEnv or MultiTurnEnv, but is a {type(env).__name__}. For a ready task, "
                "pass env_id."
            )
        task = load_layer(env_id and task_config(env_id), RLConfig)
        given = merge(task, load_layer(cfg, RLConfig))
        arguments = {
            "seed": seed,
            "exp_name": exp_name,
            "data": env and {"train": env},
            "model": model_section(model, given),
        }
        given = merge(given, {key: value for key, value in arguments.items() if value is not None})
        if env_id:
            given = reset_superseded_settings(given, task)
        stem = env_id or "run"

        def check(settings: dict[str, Any]) -> RLConfig:
            return validate(apply_lora_rate(apply_preset(settings), RLConfig), RLConfig)

        checked = resolve_run_config(given, check, stem, resume, allow_changes)
        answers = checked.collect.n_prompts * checked.collect.answers_per_question
        super().__init__(checked, stem, resume, checked.learn.batch_size or answers, allow_changes=allow_changes)
        refuse_unused_settings(self.cfg)
        self._parts, data = load_parts(checked), checked.data
        if self._trains and data.held_out and data.eval is not None:
            raise InputError(f"In the config, {HELD_OUT_BESIDE_EVAL}.")
        self._env, self._model, self._weights = env and adopted(env, checked), model, policy_state_dict
        self._envs = EnvFactory(checked, env)
        self._prompts = env.prompts if env else self._read("train", data.prompt_key, data.layout)
        self._split = split_prompts(self._prompts, checked, env)
        if data.eval is None:
            self._eval_prompts = self._split.held_out or self._prompts
        else:
            self._eval_prompts = self._read("eval", data.prompt_key, data.layout)
        self.reference_texts = None if data.ptx is None else self._read("ptx", "text")
        if self._trains:
            check_text_options_apply(self._data_sets().values())
        self._functions = self._eval_functions = load_functions(checked, checked.reward, "reward")
        if checked.eval.reward:
            self._eval_functions = load_functions(checked, checked.eval.reward, "eval.reward")
        for functions, prompts in ((self._functions, self._prompts), (self._eval_functions, self._eval_prompts)):
            for function in filter(None, functions):
                function.check_columns(prompts.column_names, prompts.name)
        self._are_models_checked = False
        self._env_counts: tuple[int | None, int | None] = None, None

    @property
    def step_names(self) -> list[str]:  # type: ignore[override]
        return rl_step_names(self.cfg)

    def _read(self, name: str, key: str | None, layout: str | None = None) -> PromptSet:
        with blaming(f"data.{name}"):
            data = self.cfg.data
            return PromptSet(
                getattr(data, name), key, layout, held_out=name == "eval", encoding=data.encoding, quoting=data.quoting
            )

    def _data_sets(self) -> dict[str, RowSet[Any]]:
        found = {"data.train": self._prompts, "data.eval": self._eval_prompts, "data.ptx": self.reference_texts}
        return {key: rows for key, rows in found.items() if getattr(self.cfg.data, key[5:]) is not None and rows}

    def _check_models(self) -> None:
        from ding_rlhf.bonus import model_checks
        from ding_rlhf.bonus import policy as rl_parts

        if not self._are_models_checked:
            self._ranks()
            if not hasattr(self._model, "actor"):
                rl_parts.check_actor_critic(
                    self.cfg, [*self._prompts.take([0]), *self._eval_prompts.take([0])], self._options
                )
                if self._trains and not hasattr(self._model, "parameters"):  # evaluation may get weights elsewhere
                    rl_parts.check_actor_files(self.cfg)
                self._check_room()
                if self._trains and not model_checks.is_under_way(self):
                    prompts = itertools.chain(self._prompts, self._eval_prompts)
                    rl_parts.refuse_unused_model_settings(self.cfg, prompts, self._options)
            rl_parts.check_sampler(self.cfg, self._model, self._trains)
            check_reward_models(self.cfg.reward, "reward")
            check_reward_models(self.cfg.eval.reward or [], "eval.reward")
            self._are_models_checked = True

    def _check_room(self) -> None:
        """Refuse prompts that would all be skipped as overlong, from the actor's tokenizer and config alone."""
        from ding_rlhf.bonus.policy import CHAT_KEYS
        from ding_rlhf.model.loading import ModelSource, context_length

        cfg = self.cfg
        source = ModelSource(cfg.model.actor, cfg.model.trust_remote_code)
        chat = ChatFormat(source.tokenizer(), *(self._options[key] for key in CHAT_KEYS))
        context = context_length(source.config)
        if self._trains:
            self.env.check_room(chat, context, cfg.collect.max_new_tokens)
        if cfg.eval.freq or not self._trains:
            self.eval_env.check_room(chat, context, cfg.eval.max_new_tokens or cfg.collect.max_new_tokens)

    @functools.cached_property
    def policy(self) -> LanguagePolicy:  # type: ignore[override]
        from ding_rlhf.bonus import policy as rl_parts

        self._check_models()
        policy = rl_parts.build_policy(self.cfg, self._model, self._weights, self._model_options())
        policy.training_env = self.env
        return policy

    @functools.cached_property
    def env(self) -> ChatEnv:
        env = self._env or self._envs.make(self._prompts)
        env.train_on(self._split, self.cfg.max_epochs)
        return env

    @property
    def _is_evaluated_on_training_prompts(self) -> bool:
        return self.cfg.data.eval is None and self._split.held_out is None

    @functools.cached_property
    def eval_env(self) -> ChatEnv:
        return self.env if self._is_evaluated_on_training_prompts else self._envs.make(self._eval_prompts)

    @functools.cached_property
    def reward(self) -> WeightedReward:
        from ding_rlhf.middleware.reward import EnvReward

        parts = self.cfg.reward
        return build_reward(self.cfg, parts, self._functions, self._options) if parts else EnvReward()

    @functools.cached_property
    def eval_reward(self) -> WeightedReward:
        parts = self.cfg.eval.reward
        return build_reward(self.cfg, parts, self._eval_functions, self._options) if parts else self.reward

    def _job(self, dtype: torch.dtype, token_budget: int) -> Job:
        from ding_rlhf.bonus import policy as rl_parts

        return rl_parts.describe_job(self.cfg, dtype, token_budget)

    def _built_in_middleware(self) -> Iterable[Middleware]:
        from ding_rlhf.bonus.rl_middleware import rl_middleware

        return rl_middleware(self, self._parts)

    def train(
        self,
        step: int | None = None,
        collector_env_num: int | None = None,
        evaluator_env_num: int | None = None,
        n_iter_log_show: int | None = None,
        n_iter_save_ckpt: int | None = None,
        context: str | None = None,
        debug: bool = False,
    ) -> TrainingReturn:
        """Train on `step` answers, rounded up to whole iterations, or for as long as the config says.

        The env counts bound how many episodes and async reward calls run at once. `context` is accepted for
        DI-engine's callers: no env runs in a subprocess.
        """
        show_log(debug)
        _at_least(1, step=step, collector_env_num=collector_env_num, evaluator_env_num=evaluator_env_num)
        _at_least(1, n_iter_log_show=n_iter_log_show)
        _at_least(0, n_iter_save_ckpt=n_iter_save_ckpt)
        bound_concurrency(self._eval_functions, evaluator_env_num)
        bound_concurrency(self._functions, collector_env_num)
        self._env_counts = collector_env_num, evaluator_env_num
        for argument, name, setting, value in (
            ("n_iter_log_show", "progress_bar", "every", n_iter_log_show),
            ("n_iter_save_ckpt", "CkptSaver", "train_freq", n_iter_save_ckpt),
        ):
            if value is not None:
                if name not in self.middleware.names:
                    raise InputError(f"{argument} would do nothing, since the middleware list has no {name}.")
                setattr(self.middleware[name], setting, value)
        collect = self.cfg.collect
        if step is not None:
            return self._run(math.ceil(step / (collect.n_prompts * collect.answers_per_question)))
        return self._run(self._iterations(len(self._split.train), collect.n_prompts, DEFAULT_ITERATIONS))

    def _open(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(open_env(self.eval_env, self._env_counts[1]))
        stack.enter_context(open_env(self.env, self._env_counts[0]))

    def _trained_policy(self) -> LanguagePolicy:
        """With `resume`, the latest checkpoint's weights serve even before `train` is called."""
        from ding_rlhf.run.checkpoint import Checkpoint

        if self.resume and not self._session.has_started and not self.policy.engine.steps:
            Checkpoint.find(self.folder).restore(self.policy)
        return self.policy

    def batch_evaluate(
        self,
        env_num: int | None = None,
        n_evaluator_episode: int | None = None,
        context: str | None = None,
        debug: bool = False,
    ) -> EvalReturn:
        """The mean score over `n_evaluator_episode` answers, or over the config's evaluation."""
        from ding_rlhf.middleware.evaluator import evaluate

        show_log(debug)
        _at_least(1, env_num=env_num, n_evaluator_episode=n_evaluator_episode)
        bound_concurrency(self._eval_functions, env_num)
        options, count = self.cfg.evaluator_options(), n_evaluator_episode
        if count:
            options |= {"max_rows": count, "n_samples": math.ceil(count / len(self._eval_prompts))}
        with open_env(self.eval_env, env_num), self._session.template_clock():
            batch, metrics = evaluate(self._trained_policy(), self.eval_env, self.eval_reward, **options)
        if count:  # every row once before any row twice
            batch = batch.select(sorted(sorted(range(len(batch)), key=lambda row: row % options["n_samples"])[:count]))
        assert batch.scores is not None
        scores = batch.scores[~batch.scores.isnan()]
        if not len(scores):
            raise InputError("The reward was None for every answer, so there is no value to report.")
        mean, deviation = float(scores.double().mean()), float(scores.double().std(correction=0))
        log.info("The mean score of %d answers is %.4g (%s).", len(scores), mean, training_note(metrics) or "held out")
        return EvalReturn(mean, deviation, batch, int(metrics["data/also_trained"]))

    def deploy(
        self,
        enable_save_replay: bool = False,
        replay_save_path: str | os.PathLike[str] | None = None,
        debug: bool = False,
    ) -> EvalReturn:
        """Answer the evaluation prompts, and log the first few exchanges. The replay is all of them, as JSON Lines."""
        from ding_rlhf.run.rollouts import save_rollouts

        result = self.batch_evaluate(debug=debug)
        if enable_save_replay or replay_save_path:
            save_rollouts([result.episodes], Path(replay_save_path or self.folder / "replay") / "rollouts.jsonl")
        for prompt, response in list(zip(result.episodes.prompts, result.episodes.responses, strict=True))[:4]:
            log.info("%r -> %r", prompt, response)
        return result

    def collect_data(
        self,
        env_num: int | None = None,
        save_data_path: str | os.PathLike[str] | None = None,
        n_sample: int | None = None,
        context: str | None = None,
        debug: bool = False,
    ) -> Path:
        """Write `n_sample` scored answers to training prompts in a new .jsonl file, or a folder. Returns the file."""
        from ding_rlhf.middleware.offline import write_rollouts

        show_log(debug)
        _at_least(1, env_num=env_num, n_sample=n_sample)
        bound_concurrency(self._functions, env_num)
        path, collect = Path(save_data_path or self.folder / "demo_data"), self.cfg.collect
        path = path if path.suffix in (".jsonl", ".json") else path / "rollouts.jsonl"
        if path.exists():
            raise InputError(f"{path} already exists. Give another save_data_path.")
        env, sizes = self._envs.make(self._prompts), (collect.n_prompts, collect.answers_per_question)
        env.train_on(self._split)
        with open_env(env, env_num), self._session.template_clock():
            write_rollouts(self._trained_policy(), env, self.reward, path, n_sample or math.prod(sizes), *sizes)
        return path

    @property
    def best(self) -> PPOF:
        """A new agent whose actor is this run's best. This agent keeps its latest weights."""
        best = self.folder / "best"
        if not best.exists():
            raise InputError(f"There is no best model in {self.folder}. Train first, with eval.freq above 0.")
        cfg = merge(as_dict(self.cfg), {"exp_name": None, "model": {"lora": None}})
        if hasattr(self._model, "chat"):
            cfg |= {
                "system_prompt": self._model.chat.system_prompt,
                "chat_template_kwargs": self._model.chat.template_kwargs,
            }
        agent = PPOF(env=self._env, model=best, cfg=cfg)
        vars(agent).update({name: vars(self)[name] for name in ("reward", "eval_reward") if name in vars(self)})
        return agent


def _at_least(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < least:
            raise InputError(f"{name} must be {least} or more, but is {count}.")
