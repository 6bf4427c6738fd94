"""The README.md of an exported model: what it is, how it was trained, how it scored, and how to load it."""

from __future__ import annotations

import importlib.metadata
import json
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

import ding_rlhf
from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.evaluation.ranking import ranking_verdicts
from ding_rlhf.framework import Context
from ding_rlhf.model.saving import ADAPTER, auto_class_of
from ding_rlhf.redaction import redacted

FILE = "README.md"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_RESULT = re.compile(
    r"(reward|source)/(.+/)?mean|(kl|length)/mean|loss|(length/)?accuracy(/low|/high)?|calibration_error", re.DOTALL
)
_Results = dict[int, dict[str, float]]  # by iteration


class ModelCard:
    """Follows a run through `record`, and writes what it knows. `base` is a hub id or a folder.

    A run from a config sets `about`, to the name of its `algorithm` and its `settings`.
    """

    def __init__(self, base: str | None = None, chat: ChatFormat | None = None) -> None:
        self.about: Mapping[str, Any] = {}
        self._base, self._chat = base and (os.path.abspath(base) if os.path.exists(base) else base), chat
        self._seen: dict[str, Any] = {"iteration": None, "evaluations": {}, "batches": {}, "steps": [], "plain": False}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._seen)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen.update(state)

    def record(self, ctx: Context) -> None:
        """Of each kind of result, it keeps the starting weights' and the latest."""
        seen = self._seen
        seen["iteration"] = ctx.iteration
        seen["steps"] = [name for name in ctx.timings if name != "listeners"] or seen["steps"]
        if _results(ctx.metrics, "eval/"):
            evaluation = _without_prefix(ctx.metrics, "eval/")
            seen["note"], seen["verdicts"] = training_note(evaluation), ranking_verdicts(evaluation)
        for kind, prefix, first in (("evaluations", "eval/", 0), ("batches", "", 1)):
            kept = {at: found for at, found in seen[kind].items() if at <= ctx.iteration}
            if results := _results(ctx.metrics, prefix):
                kept = {at: found for at, found in kept.items() if at == first} | {ctx.iteration: results}
            seen[kind] = kept
        if self._chat is not None and (prompt := _first_prompt(getattr(ctx, "train_data", None))) is not None:
            seen["plain"] = self._chat.is_plain(prompt)

    def write(self, folder: Path) -> None:
        """`folder` holds the model's config and tokenizer already."""
        text = "\n\n".join(self._blocks(folder)) + "\n"
        (folder / FILE).write_text(text, encoding="utf-8", errors="backslashreplace")

    def forget_evaluations(self) -> None:
        """The reward or the evaluation has changed, so the earlier scores are no baseline for the later ones."""
        self._seen |= {"evaluations": {}, "batches": {}}

    def _blocks(self, folder: Path) -> Iterator[str]:
        config = json.loads((folder / "config.json").read_bytes())
        auto_class = auto_class_of(config["architectures"][0]).__name__
        is_scorer, has_adapter = "Classification" in auto_class, (folder / ADAPTER).exists()
        about, base = redacted(self.about), redacted(self._base)
        settings = about.get("settings", {})
        yield _front_matter(base, about, is_scorer, has_adapter)
        yield f"# {'Reward' if is_scorer else 'Language'} model trained with ding_rlhf"
        facts = {
            "Base model": [base],
            "Algorithm": [about.get("algorithm")],
            "Middleware": [] if about else self._seen["steps"],
            "Training data": _listed(settings.get("data", {}).get("train")),
            "Reward": [_reward_name(part) for part in settings.get("reward", [])],
            "Weights from iteration": [self._seen["iteration"]],
            "Libraries": _versions(has_adapter) if self._base else [],  # without a base, this process did not train it
        }
        known = {name: [_code(value) for value in values if value is not None] for name, values in facts.items()}
        lines = [f"- {name}: {', '.join(values)}" for name, values in known.items() if values]
        yield "\n".join(lines) or "Its checkpoint holds no record of the training."
        if has_adapter:
            yield f"The weights have the LoRA adapter merged in. The adapter alone is in `{ADAPTER}/`."
        yield from self._result_blocks()
        yield "## Usage"
        yield _fenced(usage(folder, auto_class, "auto_map" in config, self._seen["plain"], self._chat), "python")
        if settings:
            yield "## Settings"
            yield "Paths are cut to their end. URLs and text that may be secret are left out."
            yield _fenced(yaml.safe_dump(_without_unset(settings), sort_keys=False, allow_unicode=True), "yaml")

    def _result_blocks(self) -> Iterator[str]:
        now, evaluations, batches = (self._seen[name] for name in ("iteration", "evaluations", "batches"))
        if evaluations or batches:
            yield "## Results"
        if evaluations:
            staleness = "" if now in evaluations else "these weights themselves were not evaluated"
            remarks = "; ".join(filter(None, [self._training_note(), staleness]))
            yield f"In evaluation ({remarks}):" if remarks else "In evaluation:"
            yield _table(evaluations, {now: f"These weights (iteration {now})", 0: "Before training"})
            yield from self._seen.get("verdicts", ())
        if batches:
            yield "On an iteration's training batch, before its update:"
            yield _table(batches, {})

    def _training_note(self) -> str:
        if "note" in self._seen:
            return str(self._seen["note"])
        settings = self.about.get("settings", {})  # an earlier release evaluated the run, and counted nothing
        return "on training prompts" if "collect" in settings and settings["data"].get("eval") is None else ""


def _without_prefix(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {str(name).removeprefix(prefix): value for name, value in metrics.items() if str(name).startswith(prefix)}


def _results(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    named = _without_prefix(metrics, prefix)
    return {name: float(v) for name, v in named.items() if _RESULT.fullmatch(name) and isinstance(v, numbers.Real)}


def _first_prompt(batch: Any) -> Any:
    """Of an `EpisodeBatch`, or of a supervised stage's examples."""
    if isinstance(batch, list) and batch:
        return getattr(getattr(batch[0], "row", None), "prompt", None)
    return next(iter(getattr(batch, "prompts", ())), None)


def _versions(has_adapter: bool) -> list[str]:
    libraries = ["torch", "transformers", "tokenizers", *["peft"] * has_adapter]
    return [f"ding_rlhf {ding_rlhf.__version__}", *(f"{name} {importlib.metadata.version(name)}" for name in libraries)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _reward_name(part: Mapping[str, Any]) -> str:
    name = next(part[kind] for kind in ("model", "function", "judge", "url") if part.get(kind))
    return name if part["weight"] == 1 else f"{part['weight']:g} x {name}"


def _without_unset(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_unset(item) for name, item in value.items() if item not in (None, [], {})}
    return [_without_unset(item) for item in value] if isinstance(value, list) else value


def _front_matter(base: str | None, about: Mapping[str, Any], is_scorer: bool, has_adapter: bool) -> str:
    """The Hub refuses a card whose `base_model` or `datasets` are not its ids. A redacted path never looks like one."""
    sources = _listed(about.get("settings", {}).get("data", {}).get("train"))
    algorithm = [about["algorithm"]] if re.fullmatch(r"\w+", str(about.get("algorithm", "")), re.ASCII) else []
    fields = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if is_scorer else "text-generation",
        "base_model": base if base and _HUB_ID.fullmatch(base) else None,
        "datasets": [found[0] for source in sources if (found := _HUB_ID.match(str(source)))],
        "tags": ["ding_rlhf", *algorithm, *["lora"] * has_adapter],
    }
    return f"---\n{yaml.safe_dump(_without_unset(fields), sort_keys=False)}---"


def _table(results: _Results, headings: Mapping[int, str]) -> str:
    names = dict.fromkeys(name for found in results.values() for name in found if not name.startswith("accuracy/"))
    rows = [["Metric", *(headings.get(at, f"Iteration {at}") for at in results)], ["---"] * (len(results) + 1)]
    for name in names:
        cells = (_cell(found, name) for found in results.values())
        rows.append([_code(redacted(name)).replace("|", "\\|"), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(results: Mapping[str, float], name: str) -> str:
    if name not in results:
        return ""
    if f"{name}/low" in results:
        return f"{results[name]:.4g} (95% interval {results[f'{name}/low']:.2f} to {results[f'{name}/high']:.2f})"
    return f"{results[name]:.4g}"


def _backticks(text: str, least: int) -> str:
    """More than `text` has in a row, so that it cannot close them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: Any) -> str:
    text = " ".join(str(value).split())
    ticks, space = _backticks(text, 1), " " * ("`" in text or not text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _fenced(text: str, language: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


_LOAD = """\
from transformers import {auto_class}, AutoTokenizer

folder = "."  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = {auto_class}.from_pretrained(folder{trust})
"""
_SCORE = "score = model(**inputs).logits[0, 0].item()\nprint(score)"
_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=32)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def usage(folder: Path, auto_class: str, has_own_code: bool, is_plain: bool, chat: ChatFormat | None) -> str:
    """`is_plain` says that the prompts trained on went through no template, even if the model has one."""
    is_scorer = "Classification" in auto_class
    if is_plain or not (folder / "chat_template.jinja").exists():
        text = '"Hello" + " there."' if is_scorer else '"Hello"'
        inputs = f'inputs = tokenizer({text}, return_tensors="pt")' + "  # a prompt and its answer" * is_scorer
    else:
        inputs = _templated(chat, is_scorer)
    load = _LOAD.format(auto_class=auto_class, trust=", trust_remote_code=True" * has_own_code)
    return "\n".join([load, inputs, _SCORE if is_scorer else _GENERATE])


def _templated(chat: ChatFormat | None, is_scorer: bool) -> str:
    turns = {
        "system": chat and redacted(chat.system_prompt),
        "user": "Hello",
        "assistant": "Hi." if is_scorer else None,
    }
    messages = [f"    { {'role': role, 'content': text}!r}," for role, text in turns.items() if text is not None]
    options = ["messages", *["add_generation_prompt=True"] * (not is_scorer), 'return_tensors="pt"']
    if chat and chat.template_kwargs:
        options.append(f"**{redacted(chat.template_kwargs)!r}")
    return "\n".join(["messages = [", *messages, "]", f"inputs = tokenizer.apply_chat_template({', '.join(options)})"])
