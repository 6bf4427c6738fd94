"""The command `evaluate`, and the tables that it prints."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click

from ding_rlhf import bonus
from ding_rlhf.cli.launch import launch, nproc_option
from ding_rlhf.evaluation.summary import training_note
from ding_rlhf.text import printable


@click.command()
@click.argument("source", metavar="RUN_OR_CONFIG")
@click.argument("rest", nargs=-1, metavar="[ANOTHER] [KEY=VALUE]...")
@click.option("--resume/--restart", default=True, help="Continue an interrupted evaluation (default), or not.")
@nproc_option
def evaluate(source: str, rest: tuple[str, ...], resume: bool, nproc: int | None) -> None:
    """Score a model without training it, or compare two.

    It answers the evaluation prompts of a run, checkpoint, task or config. For another model on the same prompts, give
    a task or config with model.actor=NAME.
    """
    if nproc and nproc > 1:
        sys.exit(launch(["evaluate", "--resume" if resume else "--restart", "--", source, *rest], nproc))
    is_main = os.environ.get("RANK", "0") == "0"
    if rest and ("=" not in rest[0] or os.path.exists(rest[0])):
        comparison = bonus.compare(source, rest[0], rest[1:], resume=resume)
        if is_main:
            _print_comparison(comparison)
        return
    report = bonus.evaluate(source, rest, resume=resume)
    if is_main:
        note = training_note(report.summary)
        _print_tables(report.summary, lambda found: f"{_number(found['value'])}  {_interval(found)}", note)
        _print_limit(report.summary)
        _print_cautions(report.summary)
        click.echo(f"\nIntervals are 95%. {_pass_mark(report.summary)}")
        click.echo(f"The samples and the summary are in {report.folder}")


def _print_limit(summary: Mapping[str, Any]) -> None:
    """Say so if `eval.max_rows` left prompts out."""
    scored, available = summary.get("data/rows", 0), summary.get("data/available", 0)
    if scored + summary.get("data/skipped", 0) < available:
        click.echo(f"\nThese are {scored:.0f} of {available:.0f} prompts. For all of them, add eval.max_rows=null")


def _print_cautions(summary: Mapping[str, Any]) -> None:
    """Print the counts of what lowers a score or leaves rows out through no fault of the model's."""
    counts = {
        "Answers cut off by eval.max_new_tokens": round(summary["length/truncated"] * summary["overall"]["answers"]),
        "Turns cut off by eval.max_new_tokens": round(summary.get("env/cut_turns", 0)),
        "Prompts cut to fit": summary["data/cut"],
        "Rows skipped as overlong or unusable": summary["data/skipped"],
        "Tool calls that failed": round(summary.get("env/tool_faults", 0)),
    }
    if lines := [f"{what}: {count}" for what, count in counts.items() if count]:
        click.echo("\n".join(["", *lines]))


def _print_comparison(comparison: Mapping[str, Any]) -> None:
    def line(found: Mapping[str, Any]) -> str:
        change = f"{_number(found['value'], '+')}  {_interval(found, '+')}"
        return f"{_number(found['first'])} ->{_number(found['second'])}  {change}"

    click.echo(f"From {comparison['first']}\nto   {comparison['second']}")
    first, second = comparison["prompts"]["first"], comparison["prompts"]["second"]
    _print_tables(comparison, line, training_note(second) or training_note(first))
    _print_limit(min(first, second, key=lambda summary: summary.get("data/rows", math.inf)))
    left = comparison["unpaired"]
    if any(left.values()):
        click.echo(f"\nUnpaired prompts are left out: {left['first']} of the first, {left['second']} of the second.")
    click.echo(f"\nIntervals are 95%, of the paired difference. {_pass_mark(comparison)}")
    click.echo(f"All of it is in {comparison['file']}")


def _pass_mark(report: Mapping[str, Any]) -> str:
    return f"A pass is a score of {report['pass_score']:g} or more (eval.pass_score)."


def _print_tables(report: Mapping[str, Any], line: Callable[[Mapping[str, Any]], str], note: str) -> None:
    """Print a table for each data source. `line` formats an estimate, and `note` ends every line with a score."""
    tables = list(report["data_sources"].items())
    if len(tables) > 1:
        tables.append(("overall", report["overall"]))
    suffix = f"  ({note})" if note else ""
    for source, found in tables:
        counts = ", ".join(f"{count} {name}" for name, count in found.items() if isinstance(count, int) and count)
        click.echo(f"\n{printable(source, 200)}: {counts}")
        for name, estimate in found.items():
            if isinstance(estimate, dict) and name != "best@1":  # which is the mean
                fewer = f"  on {estimate['prompts']} prompts" if estimate["prompts"] != found["prompts"] else ""
                click.echo(f"  {name:<9}{line(estimate)}{fewer}{suffix}")


def _number(value: float | None, sign: str = "") -> str:
    return f"{'-':>8}" if value is None else f"{value:{sign}8.3f}"


def _interval(found: Mapping[str, Any], sign: str = "") -> str:
    return f"[{', '.join(f'{end:{sign}.3f}' for end in found['interval'])}]" if found["interval"] else ""
