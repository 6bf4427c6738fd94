"""Puts the page together. Users' text reaches it only through the template's escaping, or as JSON for the scripts."""

from __future__ import annotations

import os
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

import ding_rlhf
from ding_rlhf.advice import advice
from ding_rlhf.atomic_files import DiskFullError, write_file
from ding_rlhf.diagnosis import diagnose
from ding_rlhf.errors import InputError
from ding_rlhf.report import charts, settings, shorten, summary, timing
from ding_rlhf.report.answers import logged_answers
from ding_rlhf.report.before_after import before_after
from ding_rlhf.report.run import Run, read_runs
from ding_rlhf.report.tokens import COLUMNS

FORMAT_VERSION = 1  # of the JSON in the page
# Bytes for all runs together. Plotly takes 4.7 MB, and the curves at most 1.5.
_ANSWER_ROOM, _PAIR_ROOM = 2_500_000, 500_000


def write_report(*runs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Draws the run folders on one page: `output`, or else report.html in the first. Returns its path."""
    if output is not None and Path(output).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The output {output} must end in .html.")
    found = read_runs([Path(run) for run in runs])
    page, path = _render(found), Path(output or found[0].folder / "report.html")
    try:
        write_file(path, page)
    except DiskFullError:
        raise
    except OSError as error:
        argument = advice(python="the `output` argument", command_line="--output")
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place with {argument}."
        ) from error
    return path


def _render(runs: list[Run]) -> str:
    findings = [diagnose(run.rows, ignore=run.ignored_warnings, new_scales=run.new_scales) for run in runs]
    others, undrawn = charts.other_charts(runs)
    is_rl = not all(run.is_supervised for run in runs)
    data = {
        "format_version": FORMAT_VERSION,
        "runs": [{"name": run.name, "clocks": charts.clocks(run), "trainingNote": run.training_note} for run in runs],
        "charts": charts.main_charts(runs),
        "frontier": charts.frontier(runs),
        "otherCharts": others,
        "spells": charts.spells(runs, findings),
        "tokenColumns": COLUMNS,
        "pairs": [_no_answers(run) or before_after(run, _PAIR_ROOM // len(runs)) for run in runs],
        "answers": [_no_answers(run) or logged_answers(run, _ANSWER_ROOM // len(runs)) for run in runs],
    }
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.from_string(_asset("page.jinja")).render(
        runs=runs,
        findings=findings,
        headlines=list(map(summary.headlines, runs)),
        summary=summary,
        timing=timing,
        settings=settings,
        shorten=shorten,
        data=data,
        is_rl=is_rl,
        undrawn=undrawn,
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        version=ding_rlhf.__version__,
        embedded=shorten.embedded(data),
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        script="\n".join(map(_asset, ("common.js", "charts.js", "before_after.js", "answers.js"))),
    )


def _no_answers(run: Run) -> dict[str, Any] | None:
    return {"absent": "This stage of training samples no answers."} if run.is_supervised else None


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
