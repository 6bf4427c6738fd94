"""What the training commands print at the end, and making a model's text safe for a terminal."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ding_rlhf.bonus.agent import TrainingReturn
from ding_rlhf.evaluation.statistics import ranking_verdicts
from ding_rlhf.evaluation.summary import training_note
from ding_rlhf.run.folder import RunFolder

if TYPE_CHECKING:
    from ding_rlhf.preflight.memory import MemoryEstimate

# Control characters other than tab and line feed, bidirectional overrides, and lone surrogates.
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def print_outcome(result: TrainingReturn, examples: int) -> None:
    """Print a finished run's last evaluation, with up to `examples` answers, and what to do with the run next."""
    from ding_rlhf.run.best_model import untrained_notice

    folder, summary = result.folder, result.evaluation or {}
    run = RunFolder(folder)
    _print_examples(run, examples, training_note(summary))
    _print_ranking_report(summary)
    shown = shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))
    if run.model.exists():
        if _has_learnt(result.metrics):
            click.echo(f"The trained model is in {run.model}")
        else:
            click.echo(f"No update had a gradient, so the model in {run.model} has learnt nothing.")
        if run.stage() != "reward":
            click.echo(f"Talk to it with: ding-rlhf chat {shown} --compare")
    if run.metrics.exists():
        click.echo(f"Draw the run with: ding-rlhf report {shown}")
    if notice := untrained_notice(run):
        click.echo(notice)


def _has_learnt(metrics: list[dict[str, Any]]) -> bool:
    """Return False if a built-in trainer ran and never had a gradient. A user's own trainer may not report one."""
    has_built_in_trainer = any("time/multistep_trainer" in row or "time/supervised_trainer" in row for row in metrics)
    return not has_built_in_trainer or any(row.get("learn/grad_norm") for row in metrics)


def print_memory_estimate(needs: MemoryEstimate, ranks: int) -> None:
    """Print the table of a dry run."""
    rows = {"Device memory, each rank": needs.device}
    for phase, parts in (("", needs.held), ("learning: ", needs.learning), ("sampling: ", needs.sampling)):
        rows |= {f"  {phase}{name}": size for name, size in parts.items() if size}
    rows["  at start-up, instead"] = needs.start_up
    rows["Host memory, each rank, for offloading"] = needs.host
    rows["Host memory, rank 0, at its peak, more"] = needs.main_host
    rows["Checkpoint size"] = needs.checkpoint
    click.echo(f"On {ranks} {'ranks' if ranks > 1 else 'rank'}, computed from the models' configs.")
    precision = "fp32" if needs.job.dtype.itemsize == 4 else "bf16"
    click.echo(f"It assumes precision={precision} and model.token_budget={needs.job.token_budget}.")
    for name, size in rows.items():
        scale, unit = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
        click.echo(f"{name:<42}{size / scale:9.1f} {unit}")


def _print_ranking_report(found: dict[str, Any]) -> None:
    """Print a reward model's or a DPO run's accuracy on preferences. Other summaries have none."""
    if "accuracy" not in found:
        return
    note = training_note(found)
    what = f"comparisons ({note})" if note else "held-out comparisons"
    lines = [
        f"On {found['comparisons']} {what}:",
        f"  accuracy                      {found['accuracy']:6.3f}",
        f"  accuracy of longer-is-better  {found['length/accuracy']:6.3f}",
        f"  correlation with length       {found['length/correlation']:6.3f}",
        f"  calibration error             {found['calibration_error']:6.3f}",
    ]
    if found.get("accuracy/low") is not None:
        lines[1] += f"  (95% interval {found['accuracy/low']:.3f} to {found['accuracy/high']:.3f})"
    click.echo("\n".join([*lines, *ranking_verdicts(found)]))


def _print_examples(run: RunFolder, count: int, note: str) -> None:
    """Print the same evaluation prompts as answered before and after training. `note` says if they were trained on."""
    files = [run.eval.samples_before, run.eval.samples]
    if not count or not all(file.exists() for file in files):
        return
    before, after = (json.loads(file.read_text(encoding="utf-8")) for file in files)
    pairs = [(b, a) for b, a in zip(before, after, strict=False) if a["sample_index"] == 0 and a["input"] == b["input"]]
    if note and pairs:
        click.echo(f"\nFrom the evaluation ({note}):")
    if run.changes.exists() and any(json.loads(line)["new_scale"] for line in run.changes.read_bytes().splitlines()):
        pairs = [(old | {"score": None}, new) for old, new in pairs]  # the earlier scores are on another scale
    for old, new in pairs[:count]:
        prompt = new["input"] if isinstance(new["input"], str) else new["input"][-1].get("content") or ""
        click.echo(f"\n{printable(prompt)}")
        for label, sample in (("before", old), ("after ", new)):
            click.echo(f"  {label} {_format_score(sample)}  {printable(sample['output'])}")
    click.echo()


def _format_score(sample: dict[str, Any]) -> str:
    return "    -" if sample["score"] is None else f"{sample['score']:z5.2f}"


def printable(text: str, width: int = 200) -> str:
    """Return `text` on one line, cut to `width`, with every unprintable character escaped."""
    text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_controls(text: str) -> str:
    """Return all of `text`, line breaks included, with the characters that would control a terminal escaped."""
    return _TERMINAL_CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
