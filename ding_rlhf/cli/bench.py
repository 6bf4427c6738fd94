from __future__ import annotations

import sys
from pathlib import Path

import click

from ding_rlhf.cli.bench_rollout import rollout


@click.group()
def bench() -> None:
    """Measure speed and learning."""


bench.add_command(rollout)


@bench.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--smoke", is_flag=True, help="Run each experiment once and briefly, with no criterion on speed.")
@click.option("--only", multiple=True, metavar="NAME", help="Run just this one. It may be given several times.")
@click.option("--rounds", type=click.IntRange(min=1), help="Run every benchmark so many times.")
@click.option("--out", type=click.Path(path_type=Path), help="For results and history.  [default: runs/bench/<name>]")
def suite(file: Path, smoke: bool, only: tuple[str, ...], rounds: int | None, out: Path | None) -> None:
    """Run the experiments and microbenchmarks in FILE. Exits with 1 if any fails."""
    from ding_rlhf.bench import history
    from ding_rlhf.bench.suite import run_suite
    from ding_rlhf.bench.suite_file import load_suite

    out = out or Path("runs", "bench", file.stem)
    result, written = run_suite(load_suite(file, only, smoke, rounds), out)
    click.echo(f"{history.trend(history.read(out))}\n\n{history.summary(result)}\n")
    click.echo(f"The suite {'passed' if result.passed else 'failed'}. The result is in {written}")
    sys.exit(0 if result.passed else 1)


@bench.command()
@click.argument("base", type=click.Path(path_type=Path))
@click.argument("head", type=click.Path(path_type=Path))
@click.option("--raw", is_flag=True, help="Judge speeds as measured, without allowing for the machine's own.")
def compare(base: Path, head: Path, raw: bool) -> None:
    """Print two results of a suite as a Markdown table.

    Each is a result's file, or a suite's --out folder for its latest. Exits with 1 if HEAD has a regression.
    """
    from ding_rlhf.bench.compare import Comparison
    from ding_rlhf.bench.results import read_result

    comparison = Comparison(read_result(base), read_result(head), raw)
    click.echo(comparison.markdown())
    sys.exit(1 if comparison.regressions else 0)
