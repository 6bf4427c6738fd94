"""The policy that an RL config describes: its checks, its models and its size."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ding_rlhf.bonus.model_checks import (
    check_model_options,
    refuse_unused_lora_settings,
    refuse_unused_template_settings,
)
from ding_rlhf.bonus.rewards import local_models
from ding_rlhf.config.files import chat_options
from ding_rlhf.config.schema import RLConfig, SamplerSection
from ding_rlhf.config.user_middleware import uses_critic
from ding_rlhf.data import ChatFormat
from ding_rlhf.data.messages import Rendered
from ding_rlhf.distributed import Sharding, ranks
from ding_rlhf.distributed.randomness import seed_everything
from ding_rlhf.envs.chat import room_for_prompt
from ding_rlhf.envs.episodes import EpisodeEnv
from ding_rlhf.errors import InputError, blaming, describe
from ding_rlhf.generation import Completion, Request, SamplingParams
from ding_rlhf.generation.servers import ServerPool, ServerSampler
from ding_rlhf.generation.sync.push import check_can_push
from ding_rlhf.model import LanguageVAC
from ding_rlhf.model.loading import ModelSource, context_length
from ding_rlhf.model.scalar import ScalarHead, saved_head
from ding_rlhf.model.shape import Shape
from ding_rlhf.model.vac import check_same_vocabulary
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.preflight.memory import Job

log = logging.getLogger(__name__)
CHAT_KEYS = ("chat_template", "chat_template_kwargs", "system_prompt")
TYPICAL_PROMPT = 512  # tokens, for an estimate where the config sets no limit


def check_actor_critic(cfg: RLConfig, first_prompts: Sequence[Any], options: Mapping[str, Any]) -> None:
    with blaming("model.actor"):
        sources = [ModelSource(cfg.model.actor, cfg.model.trust_remote_code)]
        tokenizer = sources[0].tokenizer()
        check_model_options(cfg.model.actor, sources[0].skeleton(AutoModelForCausalLM), cfg.model)
    if critic_of(cfg) not in (None, "shared"):
        with blaming("model.critic"):
            sources.append(ModelSource(str(cfg.model.critic), cfg.model.trust_remote_code))
            check_same_vocabulary(sources[1], tokenizer)
            if saved_head(sources[1], ["score"]) and sources[1].config.num_labels != 1:
                raise InputError(f"A critic's head must give one number, but '{sources[1].name}' has several labels.")
    for section in ("collect", "eval"):
        with blaming(f"{section}.max_new_tokens"):
            limit = getattr(cfg, section).max_new_tokens or 1
            room_for_prompt(min(context_length(source.config) for source in sources), limit)
    if outside := [token for token in cfg.collect.stop_ids if token >= len(tokenizer)]:
        raise InputError(f"collect.stop_ids: {outside[0]} is outside the vocabulary of {len(tokenizer)} tokens.")
    chat = ChatFormat(tokenizer, *(options[key] for key in CHAT_KEYS))
    has_template = bool(chat.template or tokenizer.chat_template)
    for row in first_prompts:
        with blaming(row.origin):
            chat.encode(row.prompt, limit=0)
    is_bare = any(chat.is_plain(row.prompt) and not isinstance(row.prompt, Rendered) for row in first_prompts)
    if has_template and is_bare and cfg.env is None and not isinstance(cfg.data.train, EpisodeEnv):
        log.info(
            "The prompts are plain text, so the model continues them without its chat template. For a chat, write "
            "them as messages, name their column 'instruction', or set system_prompt."
        )


def check_actor_files(cfg: RLConfig) -> None:
    with blaming("model.actor"):
        ModelSource(cfg.model.actor, cfg.model.trust_remote_code).check_weight_files()


def refuse_unused_model_settings(cfg: RLConfig, prompts: Iterable[Any], options: Mapping[str, Any]) -> None:
    """Refuse LoRA and template settings that would do nothing with this actor and these prompts."""
    if not (cfg.model.lora or cfg.chat_template or cfg.chat_template_kwargs):
        return
    source = ModelSource(cfg.model.actor, cfg.model.trust_remote_code)
    refuse_unused_lora_settings(cfg.model.actor, source.skeleton(AutoModelForCausalLM), cfg.model.lora)
    chat = ChatFormat(source.tokenizer(), *(options[key] for key in CHAT_KEYS))
    has_turns = cfg.env is not None or isinstance(cfg.data.train, EpisodeEnv)
    of_rewards = (
        ModelSource(name, part.trust_remote_code).tokenizer() for name, part in local_models(cfg) if part.model
    )
    refuse_unused_template_settings(cfg, chat, None if has_turns else prompts, of_rewards)


def critic_of(cfg: RLConfig) -> str | None:
    """None where no step asks for values."""
    return cfg.model.critic if uses_critic(cfg) else None


def _adopt(model: LanguageVAC, options: Mapping[str, Any]) -> LanguageVAC:
    """A model that the user built takes the config's chat settings. The rest was fixed when it was loaded."""
    usual = {"precision": "auto", "sharding": Sharding(), "lora": None}
    for key, default in usual.items():
        if options[key] not in (default, getattr(model, key)):
            raise InputError(
                f"The config's {key} cannot apply to a LanguageVAC that is already built. Pass it to that."
            )
    is_unmet = {
        "gradient_checkpointing": options["gradient_checkpointing"] and not model.actor.checkpointing,
        "path": options["path"] == "plain" and model.packed,
    }
    for key in filter(is_unmet.get, is_unmet):
        raise InputError(f"model.{key} cannot apply to a LanguageVAC that is already built. Pass it to that.")
    if options["token_budget"] is not None:
        model.token_budget, model.has_set_budget = options["token_budget"], True
    chat = model.chat
    chat.template = options["chat_template"] or chat.template
    if options["system_prompt"] is not None:
        chat.system_prompt = options["system_prompt"]
    chat.template_kwargs |= options["chat_template_kwargs"]
    return model


def build_policy(
    cfg: RLConfig, given: Any, weights: Mapping[str, Tensor] | None, options: Mapping[str, Any]
) -> LanguagePolicy:
    seed_everything(cfg.seed)
    if critic_of(cfg) != cfg.model.critic:
        log.info("model.critic is not built, since this algorithm uses none.")
    if isinstance(given, LanguageVAC):
        model = _adopt(given, options)
    elif isinstance(given, nn.Module):
        tokenizer = ModelSource(cfg.model.actor, cfg.model.trust_remote_code).tokenizer()
        model = LanguageVAC(given, critic_of(cfg), tokenizer=tokenizer, **options)
    else:
        model = LanguageVAC(cfg.model.actor, critic_of(cfg), **options)
    if weights is not None:
        _load_weights(model, weights)
    learn = cfg.learn
    policy = LanguagePolicy(
        model,
        learn.learning_rate,
        critic_learning_rate=learn.critic_learning_rate,
        weight_decay=learn.weight_decay,
        betas=learn.betas,
        grad_norm=learn.grad_norm,
        reference=learn.kl_penalty_weight > 0,
    )
    policy.sampling = _collect_sampling(cfg)
    if cfg.sampler is not None:
        assert cfg.sampler.weights is not None
        policy.sample_on(server_pool(cfg.sampler), cfg.sampler.weights)
    return policy


def check_sampler(cfg: RLConfig, given: Any, trains: bool) -> None:
    if cfg.sampler is not None:
        loaded = given.actor.hf if isinstance(given, LanguageVAC) else given
        config = getattr(loaded, "config", None) or ModelSource(cfg.model.actor, cfg.model.trust_remote_code).config
        samplings = [
            SamplingParams(**cfg.eval_sampling()),
        ]
        if trains:
            samplings.append(dataclasses.replace(_collect_sampling(cfg), for_training=True))
        check_servers(cfg.sampler, config, samplings, trains)


def _collect_sampling(cfg: RLConfig) -> SamplingParams:
    return SamplingParams(**cfg.collect.model_dump(exclude={"n_prompts", "answers_per_question"}))


def _load_weights(model: LanguageVAC, weights: Mapping[str, Any]) -> None:
    """The state dict of a `LanguageVAC` or of its stock actor, bare or under "model" as DI-engine saves it."""
    if model.lora:
        raise InputError("policy_state_dict cannot start a LoRA run. Give an adapter's folder as model.actor.")
    if not isinstance(weights, Mapping):
        raise InputError(f"policy_state_dict must be a state dict, but is a {type(weights).__name__}.")
    weights = weights["model"] if isinstance(weights.get("model"), Mapping) else weights
    target = model if any(name.startswith("actor.") for name in weights) else model.actor.hf
    state = target.state_dict(keep_vars=True)
    given = {id(state[name]): weight for name, weight in weights.items() if name in state}
    tied = {name: given[id(tensor)] for name, tensor in state.items() if id(tensor) in given}
    try:
        target.load_state_dict({**tied, **weights})
    except RuntimeError as error:
        raise InputError(f"policy_state_dict does not fit the model ({describe(error)}).") from error
    if target is not model and isinstance(model.critic, ScalarHead) and not model.critic.weight.any():
        model.critic = ScalarHead(model.actor)  # it was scaled to the old weights' features


def describe_job(cfg: RLConfig, dtype: torch.dtype, token_budget: int) -> Job:
    model, collect = cfg.model, cfg.collect
    actor = Shape.read(model.actor, model, "AutoModelForCausalLM")
    critic = [Shape.read(name, model) for name in [critic_of(cfg)] if name and name != "shared"]
    frozen = [Shape.read(name, part, trained=False) for name, part in local_models(cfg)]
    frozen += [actor] * (cfg.learn.kl_penalty_weight > 0 and not actor.lora_parameters)
    turns, observation = cfg.max_turns, cfg.env.max_observation_tokens if cfg.env else 0
    answer = turns * collect.max_new_tokens + (turns - 1) * observation
    group = (cfg.data.max_prompt_tokens or TYPICAL_PROMPT) + collect.answers_per_question * answer
    return Job(
        (actor, *critic),
        tuple(frozen),
        dtype,
        token_budget,
        model.gradient_checkpointing,
        sampled_tokens=collect.n_prompts * group,
        overlap=cfg.overlap,
        on_servers=cfg.sampler is not None,
    )


class _DividedSampler(ServerSampler):
    """Each rank sends a share of the requests, and all get every answer."""

    def complete(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        complete = super().complete
        return ranks.divide(requests, [one.n for one in requests], lambda mine: complete(mine, params), "sampling")


def server_pool(section: SamplerSection) -> ServerPool:
    options = section.model_dump(exclude={"weights"})
    if len(section.api_key_env or ()) == 1:
        options["api_key_env"] *= len(section.urls)
    with blaming("sampler"):
        return ServerPool(**options)


def server_sampler(cfg: RLConfig) -> ServerSampler:
    """It loads no weights and pushes none."""
    assert cfg.sampler is not None
    pool, model = server_pool(cfg.sampler), cfg.model
    with blaming("model.actor"):
        return _DividedSampler(pool, model.actor, trust_remote_code=model.trust_remote_code, **chat_options(cfg))


def check_servers(section: SamplerSection, config: Any, samplings: Sequence[SamplingParams], trains: bool) -> None:
    """What can be refused before any weights are loaded. `config` is the actor's."""
    pool = server_pool(section)
    with blaming("sampler"):
        if trains or section.weights is not None:
            check_can_push(pool, config)
        if trains and section.weights is None:
            raise InputError(
                "Training needs sampler.weights: a folder that the servers see at the same path. For llama_cpp it is "
                "the server's --models-dir."
            )
        for params in samplings:
            pool.check_supported(params)
