from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from ding_rlhf.cli.results import printable

_SHOWN_ERRORS = 3


@click.command()
@click.argument("source", metavar="TASK_OR_CONFIG")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--max-rows", type=click.IntRange(min=1), help="Take only the first so many rows of data.train.")
@click.option("--resume/--restart", default=True, help="Keep the batches already measured (the default), or not.")
def rollout(source: str, overrides: tuple[str, ...], max_rows: int | None, resume: bool) -> None:
    """Measure sampling, in this process or on servers.

    It makes one pass over data.train, in batches of collect.n_prompts, and needs no reward. For answers of one length,
    set collect.min_new_tokens to collect.max_new_tokens.
    """
    from ding_rlhf.bench.rollout.job import Job
    from ding_rlhf.bench.rollout.run import measure

    folder = measure(Job(source, overrides, max_rows), resume)
    _print_speed(folder.summary)
    _print_cautions(folder.summary)
    click.echo(f"\nThe files are in {folder.path}")


def _print_speed(summary: Mapping[str, Any]) -> None:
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


def _print_cautions(summary: Mapping[str, Any]) -> None:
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
