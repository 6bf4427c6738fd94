"""A run folder's metrics and config, read without its lock."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ding_rlhf.config.files import read_mapping
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation.labels import training_note
from ding_rlhf.redaction import hide_secrets, with_secrets_hidden
from ding_rlhf.report.log_file import LogFile
from ding_rlhf.report.shorten import is_number, listed
from ding_rlhf.run.folder import RunFolder, suggest_run


@dataclass(frozen=True)
class Change:
    """A row of changes.jsonl: what differed when the run was resumed after `iteration`."""

    iteration: int
    text: str
    is_new_scale: bool  # whether scores before and after it cannot be compared


@dataclass
class Run:
    folder: Path
    name: str
    stage: str | None = None  # a list of middleware leaves neither a stage nor a config
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    rows: list[dict[str, float]] = field(default_factory=list)  # finite numbers only
    metrics: list[str] = field(default_factory=list)  # the keys of any row
    notes: list[str] = field(default_factory=list)  # what a reader must know about the data
    changes: list[Change] = field(default_factory=list)

    @property
    def iterations(self) -> int:
        return int(self.rows[-1]["iter"]) if self.rows else 0

    @property
    def is_supervised(self) -> bool:
        return self.stage != "rl" if self.stage else "loss" in self.metrics and "reward/mean" not in self.metrics

    @property
    def ignored_warnings(self) -> list[str]:
        names = self.config.get("log.ignore_warnings")
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def new_scales(self) -> set[int]:
        return {change.iteration for change in self.changes if change.is_new_scale}

    @property
    def latest_evaluation(self) -> dict[str, float]:
        """Its metrics, without `eval/`."""
        row = next((row for row in reversed(self.rows) if any(key.startswith("eval/") for key in row)), {})
        return {key.removeprefix("eval/"): value for key, value in row.items() if key.startswith("eval/")}

    @property
    def training_note(self) -> str:
        """Says that the latest evaluation's prompts are trained on. Empty if they are held out."""
        return training_note(self.latest_evaluation)

    def values(self, key: str) -> list[float]:
        return [row[key] for row in self.rows if key in row] if key in self.metrics else []

    def points(self, *keys: str) -> list[list[float]]:
        """A list for each key, from the rows that have them all."""
        rows = self.rows if set(keys) <= set(self.metrics) else []
        for key in keys:
            rows = [row for row in rows if key in row]
        return [[row[key] for row in rows] for key in keys]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    if not folders:
        raise InputError("Name at least one run folder.")
    by_path = {Path(os.path.abspath(folder)): folder for folder in folders}
    return [_read(folder, _name(path, list(by_path))) for path, folder in by_path.items()]


def _name(path: Path, paths: Sequence[Path]) -> str:
    """The shortest end of the path that no other run's has."""
    for size in range(1, len(path.parts)):
        if sum(other.parts[-size:] == path.parts[-size:] for other in paths) == 1:
            return "/".join(path.parts[-size:])
    return str(path)


def _read(folder: Path, name: str) -> Run:
    run, is_described = Run(folder, name), os.path.exists(folder / "versions.json")
    if not os.path.isdir(folder):
        fault = "is a file, not a run folder" if os.path.exists(folder) else "does not exist"
        raise InputError(f"{folder} {fault}.{suggest_run(folder)}")
    if is_described:
        run.stage = RunFolder(folder).stage()
    if is_described and (folder / "config.yaml").exists():
        run.config = _dotted(with_secrets_hidden(read_mapping(folder / "config.yaml")))  # older runs stored them
    if os.path.exists(folder / "metrics.jsonl"):
        _read_metrics(run)
        _mark_evaluations_on_training_prompts(run)
    elif not is_described:
        inside = sorted(str(path.parent) for path in folder.glob("*/metrics.jsonl"))
        hint = f" Name a run in it: {listed(inside)}." if inside else suggest_run(folder)
        raise InputError(f"{folder} holds no metrics.jsonl, so it is not the folder of a training run.{hint}")
    if os.path.exists(folder / "changes.jsonl"):
        _read_changes(run)
    return run


def _mark_evaluations_on_training_prompts(run: Run) -> None:
    """Earlier releases did not count the evaluated prompts that are trained on, and held none of data.train out."""
    if run.stage == "rl" and run.config and run.config.get("data.eval") in (None, run.config.get("data.train")):
        for row in run.rows:
            if "eval/reward/mean" in row:
                row.setdefault("eval/data/also_trained", row.get("eval/data/rows", 1))


def _read_changes(run: Run) -> None:
    log = LogFile(run.folder / "changes.jsonl", run.notes)
    for place, line in log.lines():
        row = log.parse(place, line)
        run.changes.append(Change(row["iter"], hide_secrets(str(row.get("change"))), bool(row.get("new_scale"))))


def _read_metrics(run: Run) -> None:
    log, not_finite, not_numbers = LogFile(run.folder / "metrics.jsonl", run.notes), Counter[str](), set[str]()
    names: dict[str, float] = {}
    for place, line in log.lines():
        record = log.parse(place, line)
        if record["iter"] < run.iterations:
            raise log.damaged(place, f"iteration {record['iter']} comes after iteration {run.iterations}")
        row = {sys.intern(key): value for key, value in record.items() if is_number(value)}
        for key in record.keys() - row.keys() if len(row) < len(record) else ():
            if isinstance(record[key], str | list | dict):
                not_numbers.add(key)
            else:
                not_finite[key] += 1
        run.rows.append(row)
        names |= row
    run.metrics = list(names)
    if not_finite:
        counts = [f"{key} ({count:,} of {len(run.rows):,} rows)" for key, count in sorted(not_finite.items())]
        run.notes.append(f"Values that are null or not finite are left out of {listed(counts)}.")
    if not_numbers:
        run.notes.append(f"Values that are not numbers are left out of {listed(sorted(not_numbers))}.")


def _dotted(value: Any, key: str = "") -> dict[str, Any]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {key: value} if key else {}
    parts = (_dotted(item, f"{key}.{name}" if key else str(name)) for name, item in value.items())
    return {name: item for part in parts for name, item in part.items()}
