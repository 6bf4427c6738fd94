"""What a finished run prints."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.evaluation.ranking import ranking_verdicts
from ding_rlhf.run.folder import RunFolder

if TYPE_CHECKING:
    from ding_rlhf.preflight.memory import MemoryEstimate

# Control characters but for tab and line feed; those that reorder a line; and halves of a surrogate pair.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def print_outcome(folder: Path, examples: int) -> None:
    from ding_rlhf.run.best_model import untrained_notice

    file = folder / "eval" / "summary.json"
    summary = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    _print_examples(folder, examples, training_note(summary))
    _print_ranking_report(summary)
    shown = shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))
    if (folder / "model").exists():
        if _has_learnt(folder / "metrics.jsonl"):
            click.echo(f"The trained model is in {folder / 'model'}")
        else:
            click.echo(f"No update had a gradient, so the model in {folder / 'model'} has learnt nothing.")
        if RunFolder(folder).stage() != "reward":
            click.echo(f"Talk to it with: ding-rlhf chat {shown} --compare")
    if (folder / "metrics.jsonl").exists():
        click.echo(f"Draw the run with: ding-rlhf report {shown}")
    if notice := untrained_notice(RunFolder(folder)):
        click.echo(notice)


def _has_learnt(metrics: Path) -> bool:
    """False if the run's metrics show no gradient: every answer to a prompt had one score, for instance."""
    if not metrics.exists():
        return True
    is_standard = False  # a list with a trainer of the user's own may report no gradient
    with metrics.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, AttributeError):
                row = json.loads(line)
                if row.get("learn/grad_norm"):
                    return True
                is_standard = is_standard or "time/multistep_trainer" in row or "time/supervised_trainer" in row
    return not is_standard


def print_needs(needs: MemoryEstimate, ranks: int) -> None:
    rows = {"Device memory, each rank": needs.device}
    for phase, parts in (("", needs.held), ("learning: ", needs.learning), ("sampling: ", needs.sampling)):
        rows |= {f"  {phase}{name}": size for name, size in parts.items() if size}
    rows["  at start-up, instead"] = needs.start_up
    rows["Host memory, each rank, for offloading"] = needs.host
    rows["Host memory, rank 0, at its peak, more"] = needs.main_host
    rows["Checkpoint size"] = needs.checkpoint
    click.echo(f"On {ranks} rank{'s' * (ranks > 1)}, computed from the models' configs.")
    precision = "fp32" if needs.job.dtype.itemsize == 4 else "bf16"
    click.echo(f"It assumes precision={precision} and model.token_budget={needs.job.token_budget}.")
    for name, size in rows.items():
        click.echo(f"{name:<42}" + (f"{size / 2**30:9.1f} GiB" if size >= 2**30 else f"{size / 2**20:9.1f} MiB"))


def _print_ranking_report(found: dict[str, Any]) -> None:
    if "accuracy" not in found:
        return
    note = training_note(found)
    lines = [
        f"On {found['comparisons']} comparisons ({note}):"
        if note
        else f"On {found['comparisons']} held-out comparisons:",
        f"  accuracy                      {found['accuracy']:6.3f}",
        f"  accuracy of longer-is-better  {found['length/accuracy']:6.3f}",
        f"  correlation with length       {found['length/correlation']:6.3f}",
        f"  calibration error             {found['calibration_error']:6.3f}",
    ]
    if found.get("accuracy/low") is not None:
        lines[1] += f"  (95% interval {found['accuracy/low']:.3f} to {found['accuracy/high']:.3f})"
    click.echo("\n".join([*lines, *ranking_verdicts(found)]))


def _print_examples(folder: Path, count: int, note: str) -> None:
    """The same evaluation prompts, answered before and after training. `note` says if they were trained on."""
    files = [folder / "eval" / name for name in ("samples_before.json", "samples.json")]
    if not count or not all(file.exists() for file in files):
        return
    before, after = (json.loads(file.read_text(encoding="utf-8")) for file in files)
    pairs = [(b, a) for b, a in zip(before, after, strict=False) if a["sample_index"] == 0 and a["input"] == b["input"]]
    if note and pairs:
        click.echo(f"\nFrom the evaluation ({note}):")
    changes = folder / "changes.jsonl"
    if changes.exists() and any(json.loads(line)["new_scale"] for line in changes.read_bytes().splitlines()):
        pairs = [(old | {"score": None}, new) for old, new in pairs]  # the earlier scores are on another scale
    for old, new in pairs[:count]:
        prompt = new["input"] if isinstance(new["input"], str) else new["input"][-1].get("content") or ""
        click.echo(f"\n{printable(prompt)}")
        for label, sample in (("before", old), ("after ", new)):
            click.echo(f"  {label} {_score(sample)}  {printable(sample['output'])}")
    click.echo()


def _score(sample: dict[str, Any]) -> str:
    return "    -" if sample["score"] is None else f"{sample['score']:z5.2f}"


def printable(text: str, width: int = 200) -> str:
    """On one line, and with no control character that a terminal would obey."""
    text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def inert(text: str) -> str:
    """Whole, with its line breaks, joiners and wide spaces, but with whatever a terminal would obey spelt out."""
    return _OBEYED.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
