import click

from ding_rlhf.cli.bench_rollout import rollout


@click.group()
def bench() -> None:
    """Measure speed and learning."""


bench.add_command(rollout)
