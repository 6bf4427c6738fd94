"""What `ding-rlhf chat` talks to, and with which settings. Finding it imports no torch."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ding_rlhf.config.files import read_mapping
from ding_rlhf.config.layers import apply_overrides, section_of
from ding_rlhf.config.schema import Count, NonNegative, NonNegativeInt, Positive, Section, Text, TopP, as_list
from ding_rlhf.config.validation import validate
from ding_rlhf.data import ChatFormat, DemonstrationSet, PreferenceSet, PromptSet
from ding_rlhf.data.messages import Rendered
from ding_rlhf.errors import InputError
from ding_rlhf.run.folder import RunFolder, is_checkpoint, run_of, suggest_run, weights_in

_ROWS_SEEN = 20


class ChatSampling(Section):
    max_new_tokens: Count | None = None
    min_new_tokens: NonNegativeInt = 0
    temperature: NonNegative = 1.0
    top_p: TopP = 1.0
    top_k: NonNegativeInt = 0
    repetition_penalty: Positive = 1.0
    stop_ids: Annotated[list[NonNegativeInt], BeforeValidator(as_list)] = Field(default_factory=list)
    stop_strings: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list)


class ChatSettings(ChatSampling):
    seed: NonNegativeInt = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    path: Literal["auto", "plain"] = "auto"
    trust_remote_code: bool = False
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    system_prompt: str | None = None


@dataclass(frozen=True)
class ChatSubject:
    weights: Path  # a model's folder, a checkpoint, or a ckpt/ folder, which stands for its latest whole one
    settings: ChatSettings
    run: Path | None
    config: dict[str, Any]  # the run's

    @property
    def needs_export(self) -> bool:
        return self.weights.name == "ckpt" or is_checkpoint(self.weights)

    @property
    def start(self) -> str:
        """The model that the run started from."""
        model = section_of(self.config, "model")
        if not (name := model.get("actor") or model.get("base")):
            raise InputError(f"{self.weights} is not part of a run with a config, so its starting model is not known.")
        return str(name)

    def continues_text(self, chat: ChatFormat) -> bool | None:
        """Whether it was trained on plain text, with no template around it. None if nothing tells any more."""
        if not chat.tokenizer.chat_template:  # a model is saved with whatever template it was trained with
            return True
        if self.run is None:
            return False
        system_prompt, has_turns = self.config.get("system_prompt"), bool(self.config.get("env"))
        for prompts in (self._prompts_in_data, self._prompts_on_record):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if found := list(prompts(self.run)):
                    plain = ChatFormat(chat.tokenizer, system_prompt=system_prompt).is_plain
                    return all(isinstance(p, Rendered) if has_turns else plain(p) for p in found)
        return False if system_prompt is not None or has_turns else None

    def _prompts_in_data(self, run: Path) -> Iterator[Any]:
        """From files only: a chat downloads no data, and runs none of the user's code."""
        data, stage = section_of(self.config, "data"), RunFolder(run).stage()
        if not all(os.path.isabs(name) and ".py:" not in name for name in as_list(data["train"])):
            return
        kind: Any = {"sft": DemonstrationSet, "dpo": PreferenceSet}.get(stage, PromptSet)
        key = {"key": data.get("prompt_key")} if kind is PromptSet else {}
        rows = kind(
            data["train"], layout=data.get("layout"), encoding=data.get("encoding"), quoting=data.get("quoting"), **key
        )
        for row in rows.take(range(min(len(rows), _ROWS_SEEN))):
            yield row.completion if isinstance(getattr(row, "completion", None), list) else row.prompt

    def _prompts_on_record(self, run: Path) -> Iterator[Any]:
        for sample in json.loads((run / "eval" / "samples_before.json").read_bytes()):
            yield sample["input"]


def find_chat_subject(source: Path, overrides: Sequence[str] = ()) -> ChatSubject:
    """An override may name its key as the run's config does, or without the section."""
    path = Path(os.path.abspath(source.expanduser()))
    if not path.is_dir():
        fault = "is a file" if path.exists() else "does not exist"
        hint = suggest_run(source) or " Give a run folder, a checkpoint or a model's folder."
        raise InputError(f"{source} {fault}.{hint}")
    if (path / "adapter_config.json").is_file() and (path.parent / "config.json").is_file():
        path = path.parent  # the same weights, merged, and with the tokenizer trained with
    run = run_of(path)
    if (run and RunFolder(run).stage() == "reward") or _is_classifier(weights := _weights(path)):
        raise InputError(
            f"{source} holds a reward model, which scores text and cannot write any. Train with it as "
            "`reward: [{model: ...}]`, or serve it with `ding-rlhf serve-reward`."
        )
    config = read_mapping(run / "config.yaml") if run else {}
    evaluation = {key: value for key, value in section_of(config, "eval").items() if value is not None}
    known = config | section_of(config, "model") | section_of(config, "collect") | evaluation
    # Code that comes with a model runs only when this command is told to run it.
    given = {key: known[key] for key in ChatSettings.model_fields.keys() & known.keys() - {"trust_remote_code"}}
    flat = [re.sub(r"^(collect|eval|model)\.", "", override) for override in overrides]
    return ChatSubject(weights, validate(apply_overrides(given, flat, ChatSettings), ChatSettings), run, config)


def _weights(path: Path) -> Path:
    if is_checkpoint(path) or any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        return path
    run = path.parent if path.name == "ckpt" else path  # a hand-written list's folder has no config
    try:
        latest = weights_in(path, run)
    except InputError:
        if (path / "best").is_dir():
            return path / "best"
        raise
    return latest if latest.name == "model" else run / "ckpt"


def _is_classifier(weights: Path) -> bool:
    for file in [weights / "config.json", *weights.glob("**/description/config.json")]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # loading will name any damage
            return "SequenceClassification" in json.loads(file.read_bytes())["architectures"][0]
    return False
