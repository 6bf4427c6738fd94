"""A suite's results as Markdown tables, which read well in a terminal and on GitHub. Users' text stays text."""

from collections.abc import Sequence

from ding_rlhf.bench.results import LABELS, Benchmark, Result
from ding_rlhf.text import code

_TREND_LENGTH = 5  # results


def summary(result: Result) -> str:
    """Return a table of one result's figures, and a note on each run that did not pass."""
    figures = [figure for figure in LABELS if any(figure in each.figures for each in result.benchmarks)]
    rows, notes = [], []
    for each in result.benchmarks:
        rows.append([code(each.name), each.verdict, *(number(each.figures.get(figure)) for figure in figures)])
        for run in each.runs:
            if run.outcome != "passed":
                problem, log = code(run.problem or ""), code(run.log or "")
                notes.append(f"- {code(each.name)} {run.outcome}: {problem} See {log} beside the result.")
    notes += [f"- {code(name)} is skipped in the smoke mode." for name in result.skipped]
    header = ["Benchmark", "Status", *(LABELS[figure].capitalize() for figure in figures)]
    return "\n\n".join(filter(None, [table(header, rows), "\n".join(notes)]))


def trend(results: list[Result]) -> str:
    """Return a table of the latest result's figures, beside the last few of the same suite, mode and machine."""
    latest = results[-1]
    alike = [r for r in results if (r.suite, r.mode, r.machine) == (latest.suite, latest.mode, latest.machine)]
    others = f" The history holds {len(results) - len(alike)} of others." if len(alike) < len(results) else ""
    if len(alike) == 1:
        return f"Trend: none yet, since this is the first result of this suite, mode and machine.{others}"
    shown, rows = alike[-_TREND_LENGTH:], []
    by_name = [{each.name: each for each in result.benchmarks} for result in shown]
    for benchmark in latest.benchmarks:
        series = [benchmarks.get(benchmark.name) for benchmarks in by_name]
        for figure in dict.fromkeys(figure for each in series if each for figure in each.figures) or [""]:
            cells = [_trend_cell(each, figure, benchmark) if each else "" for each in series]
            rows.append([code(benchmark.name), LABELS.get(figure, ""), *cells])
    heading = f"Trend: the last {len(shown)} of {len(alike)} results of this suite, mode and machine.{others}"
    return f"{heading}\n\n{table(['Benchmark', 'Figure', *(code(result.title) for result in shown)], rows)}"


def _trend_cell(benchmark: Benchmark, figure: str, latest: Benchmark) -> str:
    verdict = "" if benchmark.verdict == "passed" else f" ({benchmark.verdict})"
    settings = "" if benchmark.definition == latest.definition else " (other settings)"
    return f"{number(benchmark.figures.get(figure))}{verdict}{settings}".strip()


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table with aligned columns."""
    cells = [[cell.replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def number(value: float | None) -> str:
    """Format a figure with three significant digits, or in full from 1,000."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
