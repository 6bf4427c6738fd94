"""Checks of the settings for the trained model and its chat template, which need its config and tokenizer alone."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterable
from typing import Any

from ding_rlhf.bonus.agent import Agent
from ding_rlhf.config.schema import LoRASection, ModelOptions, RunConfig
from ding_rlhf.data import ChatFormat
from ding_rlhf.data.chat.format import DEFAULT_TEMPLATE
from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.model.backbone import checkpointable_layers
from ding_rlhf.model.lora import LoRA, adapter_folder, check_adapters, lora_for


def check_model_options(name: str, skeleton: Any, options: ModelOptions) -> None:
    """Refuse what loading the model `name` with these options would. `skeleton` is that model without its weights."""
    if options.gradient_checkpointing and not checkpointable_layers(skeleton):
        raise InputError(f"'{name}' does not support model.gradient_checkpointing.")
    if lora := lora_for(name, LoRA(**dict(options.lora)) if options.lora else None):
        check_adapters(skeleton, lora)


def is_under_way(agent: Agent) -> bool:
    """Whether the agent resumes a checkpoint. Such a run goes on as it began, with any settings that do nothing."""
    return bool(agent.resume and agent.cfg.exp_name) and any(agent.folder.glob("ckpt/iter_*"))


def refuse_unused_lora_settings(name: str, skeleton: Any, lora: LoRASection | None) -> None:
    """Refuse keys of `model.lora` that the model `name` would pass over."""
    if lora is None:
        return
    if adapter := adapter_folder(name):
        saved = json.loads((adapter / "adapter_config.json").read_bytes())
        own = {"rank": saved.get("r"), "alpha": saved.get("lora_alpha"), "target_modules": saved.get("target_modules")}
        for key, value in lora.model_dump(exclude_defaults=True).items():
            if value != own[key] and not (key == "target_modules" and set(value) == set(own[key] or ())):
                raise InputError(
                    f"model.lora.{key} would have no effect: training goes on from the adapter in {adapter}, which has "
                    f"{own[key]}. Take the key out, or merge that adapter and start a new one."
                )
        return
    # peft passes over a name that matches nothing, as long as another one does.
    modules = [module_name for module_name, _ in skeleton.named_modules()]
    for target in lora.target_modules or ():
        if not any(f".{module}".endswith(f".{target}") for module in modules):
            layers = dict.fromkeys(module.rpartition(".")[2] for module in modules if module)
            raise InputError(f"model.lora.target_modules: the model has no '{target}'. {suggestion(target, layers)}")


def refuse_unused_template_settings(
    cfg: RunConfig, chat: ChatFormat, rows: Iterable[Any] | None, other_tokenizers: Iterable[Any] = ()
) -> None:
    """`rows` is None where an env makes every prompt a chat. `other_tokenizers` are those of the reward models."""
    keys = [key for key in ("chat_template", "chat_template_kwargs") if getattr(cfg, key)]
    if keys and rows is not None and not any(_uses_template(chat, row) for row in rows):
        raise InputError(
            f"{keys[0]} would have no effect on training: the prompts are plain text, which the model continues "
            "without a template. Write them as messages, name their column 'instruction', or set system_prompt."
        )
    if not cfg.chat_template_kwargs:
        return
    templates = [chat.template or chat.tokenizer.chat_template or DEFAULT_TEMPLATE]
    templates += [tokenizer.chat_template or "" for tokenizer in other_tokenizers]
    known = _words(templates) | set(inspect.signature(chat.tokenizer.apply_chat_template).parameters)
    for name in cfg.chat_template_kwargs:
        if name not in known:
            raise InputError(
                f"chat_template_kwargs.{name} would have no effect: the chat template does not read it. Check its "
                "spelling, or take it out."
            )


def _uses_template(chat: ChatFormat, row: Any) -> bool:
    return not chat.is_plain(row.prompt) or isinstance(getattr(row, "completion", None), list)


def _words(templates: Iterable[Any]) -> set[str]:
    """A tokenizer may have several templates, in a dict."""
    return {word for template in templates for word in re.findall(r"\w+", str(template).replace("\\n", " "))}
