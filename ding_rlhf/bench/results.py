"""The result of a suite as it is stored, and the history of results. docs/guides/benchmarks.md describes the files."""

import logging
import statistics
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError, computed_field

from ding_rlhf.atomic_files import check_format, write_file
from ding_rlhf.data.readers.files import read_text
from ding_rlhf.data.readers.json_rows import parse_document
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
# The figures that a benchmark can have, and their headings in tables. Higher is better in each.
CALLS, SAMPLER, LEARNER, REWARD = "calls_per_second", "sampler_tokens_per_second", "learner_tokens_per_second", "reward"
LABELS = {CALLS: "calls/s", SAMPLER: "sampler tokens/s", LEARNER: "learner tokens/s", REWARD: "reward"}
_HISTORY = "history.jsonl"

Outcome = Literal["passed", "failed", "crashed", "timed out"]  # "failed" means that a criterion was missed


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Speed(_Record):
    """A speed as measured, and relative to the machine's own at the time."""

    rate: PositiveFloat  # per second
    calibrated: PositiveFloat  # per call of the calibration workload


class Run(_Record):
    """One run of a benchmark, in a process of its own."""

    outcome: Outcome = "passed"
    problem: str | None = None  # why it did not pass
    log: str | None = None  # the path of its output, relative to the result
    seconds: float = 0.0
    seed: int | None = None
    iterations: int | None = None
    speeds: dict[str, Speed] = {}  # by figure
    reward: float | None = None  # the final value of reward/mean
    criteria: dict[str, float | None] = {}  # the final value of each metric that was judged


class Benchmark(_Record):
    """All runs of one microbenchmark, or of one cell of an experiment's matrix."""

    name: str
    status: Outcome | Literal["unfinished"] = "unfinished"
    retries: int = 0  # failed runs that were made again
    definition: dict[str, Any] = {}  # the settings that two results must share for their figures to be compared
    runs: list[Run] = []

    def samples(self, calibrated: bool = False) -> dict[str, list[float]]:
        """Return each figure's value in each run, leaving out runs that were retried."""
        samples: dict[str, list[float]] = {}
        for run in [run for run in self.runs if run.outcome == "passed" or run is self.runs[-1]]:
            for figure, speed in run.speeds.items():
                samples.setdefault(figure, []).append(speed.calibrated if calibrated else speed.rate)
            if run.reward is not None:
                samples.setdefault(REWARD, []).append(run.reward)
        return samples

    @computed_field  # type: ignore[prop-decorator]
    @property
    def figures(self) -> dict[str, float]:
        """The median of each figure, as measured."""
        return {figure: statistics.median(values) for figure, values in self.samples().items()}

    @property
    def verdict(self) -> str:
        """The status, with the number of retries."""
        noun = "retry" if self.retries == 1 else "retries"
        return f"{self.status} after {self.retries} {noun}" if self.retries else self.status


class Result(_Record):
    """One run of a whole suite, with the code and the machine that it ran on."""

    format_version: int = FORMAT_VERSION
    suite: str
    mode: Literal["full", "smoke"]
    date: str  # ISO 8601, in UTC
    commit: str | None
    dirty: bool  # whether tracked files differed from the commit
    machine: dict[str, str | int]
    versions: dict[str, str]
    benchmarks: list[Benchmark]
    skipped: list[str] = []  # by the smoke mode

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether every benchmark passed."""
        return all(benchmark.status == "passed" for benchmark in self.benchmarks)

    @property
    def title(self) -> str:
        """The date and the commit, with a + for uncommitted changes."""
        return f"{self.date[:16].replace('T', ' ')} {(self.commit or 'no commit')[:9]}{'+' if self.dirty else ''}"

    def write(self, file: Path) -> None:
        """Write it as JSON, atomically."""
        write_file(file, self.model_dump_json(indent=1) + "\n")


def read_result(path: Path) -> Result:
    """Read a result from its file, from a folder that holds one, or from a suite's folder, which gives its latest."""
    candidates = [path / "result.json", path / "latest.json"] if path.is_dir() else []
    file = next((candidate for candidate in candidates if candidate.exists()), path)
    if file.is_dir():
        raise InputError(f"{path} holds no finished result of `bench suite`: neither latest.json nor result.json.")
    text = read_text(file)
    if file.suffix == ".jsonl" and "\n" in text.strip():
        raise InputError(f"{file} is a history of several results. Give one of the dated folders beside it.")
    return _parse_result(text, str(file))


def append_to_history(out: Path, result: Result) -> None:
    """Add a line to the history in a suite's folder."""
    with (out / _HISTORY).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        line_break = b"" if file.read() in (b"", b"\n") else b"\n"  # the last write may have been cut short
        file.write(line_break + result.model_dump_json().encode() + b"\n")


def read_history(out: Path) -> list[Result]:
    """Return the results in a suite's folder, oldest first. A damaged line is skipped with a warning."""
    file, results = out / _HISTORY, []
    for row, line in enumerate(file.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1):
        try:
            if line.strip():
                results.append(_parse_result(line, f"{file}, row {row},"))
        except InputError as error:
            log.warning("%s The trend leaves it out.", error)
    return results


def _parse_result(text: str, place: str) -> Result:
    content = parse_document(text, place)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{place} is not a result of `bench suite`: it has no format_version.")
    check_format(version, FORMAT_VERSION, place)
    try:
        return Result.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{place} is not a result of `bench suite` ('{key}': {first['msg']}).") from None
