"""What a finished run prints."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ding_rlhf.bonus.run_folder import stage_of

if TYPE_CHECKING:
    from ding_rlhf.bonus.memory import Needs

# Control characters but for tab and line feed; those that reorder a line; and halves of a surrogate pair.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def print_outcome(folder: Path, examples: int) -> None:
    _print_examples(folder, examples)
    _print_ranking_report(folder / "eval" / "summary.json")
    shown = shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))
    if (folder / "model").exists():
        click.echo(f"The trained model is in {folder / 'model'}")
        if stage_of(folder) != "reward":
            click.echo(f"Talk to it with: ding-rlhf chat {shown} --compare")
    if (folder / "metrics.jsonl").exists():
        click.echo(f"Draw the run with: ding-rlhf report {shown}")


def print_needs(needs: Needs, ranks: int) -> None:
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


def _print_ranking_report(file: Path) -> None:
    found = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    if "accuracy" in found:
        click.echo(
            f"On {found['comparisons']} held-out comparisons:\n"
            f"  accuracy                      {found['accuracy']:6.3f}\n"
            f"  accuracy of longer-is-better  {found['length/accuracy']:6.3f}\n"
            f"  correlation with length       {found['length/correlation']:6.3f}\n"
            f"  calibration error             {found['calibration_error']:6.3f}"
        )


def _print_examples(folder: Path, count: int) -> None:
    """The same evaluation prompts, answered before and after training."""
    files = [folder / "eval" / name for name in ("samples_before.json", "samples.json")]
    if not count or not all(file.exists() for file in files):
        return
    before, after = (json.loads(file.read_text(encoding="utf-8")) for file in files)
    pairs = [(b, a) for b, a in zip(before, after, strict=False) if a["sample_index"] == 0 and a["input"] == b["input"]]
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
