"""A suite's results over time, one on each line of history.jsonl, and the tables that show them."""

from __future__ import annotations

import logging
from pathlib import Path

from ding_rlhf.bench.markdown import code, number, table
from ding_rlhf.bench.results import LABELS, Benchmark, Result, parse_result
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)
_NAME = "history.jsonl"
_SHOWN = 5  # results in a trend


def append(out: Path, result: Result) -> None:
    file = out / _NAME
    is_cut_short = file.exists() and file.read_bytes()[-1:] not in (b"", b"\n")
    with file.open("ab") as lines:
        lines.write(b"\n" * is_cut_short + result.model_dump_json().encode() + b"\n")


def read(out: Path) -> list[Result]:
    """A line that cannot be read is named, and left in the file."""
    file, results = out / _NAME, []
    for row, line in enumerate(file.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
        try:
            results += [parse_result(line, f"{file}, row {row},")] if line.strip() else []
        except InputError as error:
            log.warning("%s The trend leaves it out.", error)
    return results


def summary(result: Result) -> str:
    figures = [figure for figure in LABELS if any(figure in each.figures for each in result.benchmarks)]
    rows = [
        [code(each.name), each.verdict, *(number(each.figures.get(figure)) for figure in figures)]
        for each in result.benchmarks
    ]
    notes = [
        f"- {code(each.name)} {run.outcome}: {code(run.problem or '')} See {code(run.log or '')} beside the result."
        for each in result.benchmarks
        for run in each.runs
        if run.outcome != "passed"
    ]
    notes += [f"- {code(name)} is skipped in the smoke mode." for name in result.skipped]
    header = ["Benchmark", "Status", *(LABELS[figure].capitalize() for figure in figures)]
    return "\n\n".join(filter(None, [table(header, rows), "\n".join(notes)]))


def trend(results: list[Result]) -> str:
    """The latest result's figures, after those of the last few of its suite, mode and machine."""
    latest = results[-1]
    alike = [r for r in results if (r.suite, r.mode, r.machine) == (latest.suite, latest.mode, latest.machine)]
    others = f" The history holds {len(results) - len(alike)} of others." * (len(alike) < len(results))
    if len(alike) == 1:
        return f"Trend: none yet, since this is the first result of this suite, mode and machine.{others}"
    shown, rows = alike[-_SHOWN:], []
    by_name = [{each.name: each for each in result.benchmarks} for result in shown]
    for benchmark in latest.benchmarks:
        series = [found.get(benchmark.name) for found in by_name]
        for figure in dict.fromkeys(figure for each in series if each for figure in each.figures) or [""]:
            cells = (_cell(each, figure, benchmark) for each in series)
            rows.append([code(benchmark.name), LABELS.get(figure, ""), *cells])
    heading = f"Trend: the last {len(shown)} of {len(alike)} results of this suite, mode and machine.{others}"
    return f"{heading}\n\n{table(['Benchmark', 'Figure', *(code(result.title) for result in shown)], rows)}"


def _cell(benchmark: Benchmark | None, figure: str, latest: Benchmark) -> str:
    if benchmark is None:
        return ""
    notes = [benchmark.verdict] * (benchmark.verdict != "passed")
    notes += ["other settings"] * (benchmark.definition != latest.definition)
    return f"{number(benchmark.figures.get(figure))}{''.join(f' ({note})' for note in notes)}".strip()
