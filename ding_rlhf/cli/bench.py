"""`ding-rlhf bench`: its commands `suite`, `compare` and `rollout`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ding_rlhf.run.folder import RUNS
from ding_rlhf.text import printable

_SHOWN_ERRORS = 3


@click.group()
def bench() -> None:
    """Measure speed and learning."""


@bench.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--smoke", is_flag=True, help="Run each experiment once and briefly, with no criterion on speed.")
@click.option("--only", multiple=True, metavar="NAME", help="Run just this one. It may be given several times.")
@click.option("--rounds", type=click.IntRange(min=1), help="Run every benchmark so many times.")
@click.option("--out", type=click.Path(path_type=Path), help="For results and history.  [default: runs/bench/<name>]")
def suite(file: Path, smoke: bool, only: tuple[str, ...], rounds: int | None, out: Path | None) -> None:
    """Run the experiments and microbenchmarks in FILE. Exits with 1 if any fails."""
    from ding_rlhf.bench import markdown, results
    from ding_rlhf.bench.suite import run_suite
    from ding_rlhf.bench.suite_file import load_suite

    out = out or RUNS / "bench" / file.stem
    result, written = run_suite(load_suite(file, only, smoke, rounds), out)
    click.echo(f"{markdown.trend(results.read_history(out))}\n\n{markdown.summary(result)}\n")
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


@bench.command()
@click.argument("source", metavar="TASK_OR_CONFIG")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--max-rows", type=click.IntRange(min=1), help="Take only the first so many rows of data.train.")
@click.option("--resume/--restart", default=True, help="Keep the batches already measured (the default), or not.")
def rollout(source: str, overrides: tuple[str, ...], max_rows: int | None, resume: bool) -> None:
    """Measure sampling, in this process or on servers.

    It makes one pass over data.train, in batches of collect.n_prompts, and needs no reward. For answers of one length,
    set collect.min_new_tokens to collect.max_new_tokens.
    """
    from ding_rlhf.bench.rollout.benchmark import RolloutBenchmark

    folder = RolloutBenchmark(source, overrides, max_rows).run(resume)
    _print_rollout_summary(folder.summary)
    click.echo(f"\nThe files are in {folder.path}")


def _print_rollout_summary(summary: Mapping[str, Any]) -> None:
    """Print the speed, the table of times and lengths, and any counts that qualify them."""
    click.echo(
        f"\n{summary['throughput_tokens_per_sec']:.1f} tokens/s on {printable(summary['ran_on'])}\n"
        f"{summary['response_tokens']} tokens in {summary['seconds']:.2f} s (batches: {summary['batches']}, prompts: "
        f"{summary['prompts']}, answers: {summary['answers']}, failed requests: {summary['failed_requests']})\n"
    )
    click.echo(" " * 26 + "".join(f"{name:>10}" for name in summary["latency"]))
    for label, key, digits in (
        ("Time to first token, s", "time_to_first_token", 3),
        ("Latency, s", "latency", 3),
        ("Answer length, tokens", "response_length", 1),
    ):
        if summary[key]:
            click.echo(f"{label:<26}" + "".join(f"{value:10.{digits}f}" for value in summary[key].values()))
    lost = summary["time_lost_to_longest"]
    click.echo(
        f"\nTime lost to the longest answers: {lost['finished_answers_waiting']:.0%} "
        f"(the slowest tenth ran alone for {lost['slowest_tenth_alone']:.0%})"
    )
    counts = {
        "Answers cut off by collect.max_new_tokens": summary["finish_reasons"].get("length"),
        "Prompts cut to fit": summary["cut_prompts"],
        "Rows skipped as overlong or unusable": summary["skipped_rows"],
        "Retries": summary["retries"],
        **{f"Answers from {url}": count for url, count in summary["answers_by_url"].items()},
        **{f"Failed ({error})": count for error, count in list(summary["errors"].items())[:_SHOWN_ERRORS]},
    }
    for what, count in counts.items():
        if count:
            click.echo(f"{printable(what, 400)}: {count}")
