"""`ding-rlhf report`: the command around `ding_rlhf.report.write_report`."""

from __future__ import annotations

from pathlib import Path

import click


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the page here instead.")
def report(runs: tuple[Path, ...], output: Path | None) -> None:
    """Draw runs, finished or live, as one page.

    The page is written to report.html in the first run's folder.
    """
    from ding_rlhf.report import write_report  # late: it loads plotly

    click.echo(f"The report is in {write_report(*runs, output=output)}")
