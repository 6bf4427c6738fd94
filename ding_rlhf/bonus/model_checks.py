"""Checks of the settings for the trained model and its chat template, which need its config and tokenizer alone."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ding_rlhf.bonus.schema import Adapters, ModelOptions, RunConfig
from ding_rlhf.data import ChatFormat
from ding_rlhf.data.chat import DEFAULT_TEMPLATE
from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.model.body import checkpointable_layers
from ding_rlhf.model.lora import LoRA, adapter_folder, check_adapters, lora_for


def check_model_options(name: str, skeleton: Any, options: ModelOptions) -> None:
    """Refuse what loading the model `name` with these options would. `skeleton` is that model without its weights."""
    if options.gradient_checkpointing and not checkpointable_layers(skeleton):
        raise InputError(f"'{name}' does not support model.gradient_checkpointing.")
    if lora := lora_for(name, options.lora and LoRA(**dict(options.lora))):
        check_adapters(skeleton, lora)


def refuse_unused_lora_settings(name: str, skeleton: Any, lora: Adapters | None) -> None:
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
    cfg: RunConfig, chat: ChatFormat, is_all_plain: bool, other_tokenizers: Sequence[Any] = ()
) -> None:
    """`is_all_plain` says that the prompts are plain text. `other_tokenizers` are those of the reward models."""
    for key in ("chat_template", "chat_template_kwargs"):
        if is_all_plain and getattr(cfg, key):
            raise InputError(
                f"{key} would have no effect: the prompts are plain text, which the model continues without a "
                "template. Write them as messages, name their column 'instruction', or set system_prompt."
            )
    templates = [chat.template or chat.tokenizer.chat_template or DEFAULT_TEMPLATE]
    templates += [tokenizer.chat_template or "" for tokenizer in other_tokenizers]
    known = _words(templates) | set(inspect.signature(chat.tokenizer.apply_chat_template).parameters)
    for name in cfg.chat_template_kwargs:
        if name not in known:
            raise InputError(
                f"chat_template_kwargs.{name} would have no effect: the chat template does not read it. Check its "
                "spelling, or take it out."
            )


def _words(templates: Iterable[Any]) -> set[str]:
    """A tokenizer may have several templates, in a dict."""
    return {word for template in templates for word in re.findall(r"\w+", str(template).replace("\\n", " "))}
