"""What a run of a suite found, as it is stored."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, computed_field

from ding_rlhf.atomic_files import write_file
from ding_rlhf.data.readers.json_text import parse_document
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.errors import InputError

FORMAT_VERSION = 1
CALLS, SAMPLER, LEARNER, REWARD = "calls_per_second", "sampler_tokens_per_second", "learner_tokens_per_second", "reward"
LABELS = {CALLS: "calls/s", SAMPLER: "sampler tokens/s", LEARNER: "learner tokens/s", REWARD: "reward"}

Outcome = Literal["passed", "failed", "crashed", "timed out"]  # "failed" is for a criterion
_Rate = Annotated[float, Field(gt=0)]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Speed(_Record):
    rate: _Rate  # per second
    calibrated: _Rate  # per call of the calibration workload


class Run(_Record):
    """One process."""

    outcome: Outcome = "passed"
    problem: str | None = None
    log: str | None = None
    seconds: float = 0.0
    seed: int | None = None
    iterations: int | None = None
    speeds: dict[str, Speed] = Field(default_factory=dict)
    reward: float | None = None
    criteria: dict[str, float | None] = Field(default_factory=dict)  # the values that were judged


class Benchmark(_Record):
    name: str
    status: Outcome | Literal["unfinished"] = "unfinished"
    retries: int = 0
    definition: dict[str, Any] = Field(default_factory=dict)
    runs: list[Run] = Field(default_factory=list)

    def samples(self, calibrated: bool = False) -> dict[str, list[float]]:
        """Each figure, from each run that counts. One that was retried does not."""
        found: dict[str, list[float]] = {}
        for run in [run for run in self.runs if run.outcome == "passed" or run is self.runs[-1]]:
            for figure, speed in run.speeds.items():
                found.setdefault(figure, []).append(speed.calibrated if calibrated else speed.rate)
            if run.reward is not None:
                found.setdefault(REWARD, []).append(run.reward)
        return found

    @computed_field  # type: ignore[prop-decorator]
    @property
    def figures(self) -> dict[str, float]:
        return {figure: statistics.median(values) for figure, values in self.samples().items()}

    @property
    def verdict(self) -> str:
        return self.status + (f" after {self.retries} retr{'y' if self.retries == 1 else 'ies'}" * bool(self.retries))

    @property
    def problem(self) -> str | None:
        return self.runs[-1].problem if self.runs else None


class Result(_Record):
    format_version: int = FORMAT_VERSION
    suite: str
    mode: Literal["full", "smoke"]
    date: str
    commit: str | None
    dirty: bool  # whether tracked files differed from the commit
    machine: dict[str, str | int]
    versions: dict[str, str]
    benchmarks: list[Benchmark]
    skipped: list[str] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(benchmark.status == "passed" for benchmark in self.benchmarks)

    @property
    def title(self) -> str:
        return f"{self.date[:16].replace('T', ' ')} {(self.commit or 'no commit')[:9]}{'+' * self.dirty}"

    def write(self, file: Path) -> None:
        write_file(file, self.model_dump_json(indent=1) + "\n")


def read_result(path: Path) -> Result:
    """From a result's file, a folder that holds one, or a suite's folder, which gives its latest."""
    names = [path / name for name in ("result.json", "latest.json")] if path.is_dir() else []
    file = next((name for name in names if name.exists()), path)
    if file.is_dir():
        raise InputError(f"{path} holds no finished result of `bench suite`: neither latest.json nor result.json.")
    text = read_text(file)
    if file.suffix == ".jsonl" and "\n" in text.strip():
        raise InputError(f"{file} is a history of several results. Give one of the dated folders beside it.")
    return parse_result(text, str(file))


def parse_result(text: str, place: str) -> Result:
    content = parse_document(text, place)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{place} is not a result of `bench suite`: it has no format_version.")
    if version > FORMAT_VERSION:
        raise InputError(f"{place} was written by a later release, in format {version}. Upgrade ding_rlhf.")
    try:
        return Result.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise InputError(f"{place} is not a result of `bench suite` ('{key}': {fault['msg']}).") from None
