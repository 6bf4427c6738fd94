from __future__ import annotations

from pathlib import Path

import click


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the page here instead.")
def report(runs: tuple[Path, ...], output: Path | None) -> None:
    """Draw runs, finished or live, as one page.

    The page is report.html, in the first one's folder.
    """
    from ding_rlhf.report import write_report

    click.echo(f"The report is in {write_report(*runs, output=output)}")
