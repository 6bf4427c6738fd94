"""A benchmark's files. A batch counts once its line is in the journal, which is written last."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ding_rlhf.atomic_files import explain_write_errors, write_file
from ding_rlhf.bench.rollout.batch import Batch, Measurement
from ding_rlhf.bench.rollout.summary import summarise
from ding_rlhf.bench.rollout.tables import HEADERS, lines_of
from ding_rlhf.config.stored import storable
from ding_rlhf.errors import InputError, describe

FORMAT_VERSION = 1  # of the summary and the journal
SUMMARY, JOURNAL = "rollout_summary.json", "rollout_batches.jsonl"
_OF_TRAINING = ("versions.json", "metrics.jsonl", "ckpt")


def refuse_to_overwrite(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} (exp_name) is a file.")
    if any((path / name).exists() for name in _OF_TRAINING):
        raise InputError(f"{path} holds a training run. Give the benchmark a folder of its own, by exp_name=FOLDER.")
    if not (path / JOURNAL).exists() and (held := [name for name in (*HEADERS, SUMMARY) if (path / name).exists()]):
        raise InputError(f"{path} already holds {held[0]}, which this would overwrite. Choose another exp_name.")


def unfinished(settings: Mapping[str, Any]) -> Path | None:
    """The latest numbered folder in which this benchmark was cut off."""
    for file in sorted(Path("runs").glob(f"rollout-*/{SUMMARY}"), key=lambda file: (len(str(file)), file))[::-1]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(file.read_bytes())
            if stored["settings"] == settings and not stored["finished"]:
                return file.parent
    return None


class Folder:
    """Hold its lock first. Nothing is written before `begin`, and a folder without a batch is free for any settings."""

    def __init__(self, path: Path, settings: Mapping[str, Any], resume: bool) -> None:
        refuse_to_overwrite(path)
        self.path, self._settings = path, settings
        self.batches: list[Measurement] = []
        self.summary: dict[str, Any] = {}
        with self._reading(JOURNAL) as journal:
            lines = journal.read_bytes().split(b"\n")[:-1] if journal.exists() else []
        if lines:
            self._check_settings()
        if lines and resume:
            with self._reading(JOURNAL):
                self.batches = [Measurement(**json.loads(line)) for line in lines]
                if [batch.batch_index for batch in self.batches] != list(range(len(lines))):
                    raise ValueError("its batches are not in order")
                summarise(self.batches)
            self._sizes = {name: self._size_of_batches(name) for name in (*HEADERS, JOURNAL)}
        else:
            self.summary = {}

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            advice = "Choose another exp_name." if name == SUMMARY else "Pass --restart, or choose another exp_name."
            raise InputError(f"{self.path / name} is damaged ({describe(error)}). {advice}") from error

    def _check_settings(self) -> None:
        with self._reading(SUMMARY) as file:
            self.summary = json.loads(file.read_bytes())
            if (version := self.summary["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a later release, in format {version}. Upgrade ding_rlhf.")
            old, new = self.summary["settings"], self._settings
            old = {key: storable(value, key) for key, value in old.items()}  # an earlier release stored secrets
            changed = [key for key in {**new, **old} if old.get(key) != new.get(key)]
        if changed:
            key = changed[0]
            is_shown = not key.startswith("the ")
            change = f"was {old.get(key)!r:.80}, not {new.get(key)!r:.80}" if is_shown else "have changed"
            raise InputError(f"{self.path} holds another benchmark: {key} {change}. Choose another exp_name.")

    def _size_of_batches(self, name: str) -> int:
        """The bytes that belong to the batches in the journal. One more line, or part of one, may follow."""
        with self._reading(name) as path, path.open("rb") as file:
            for _ in range(len(self.batches) + bool(HEADERS.get(name))):
                if not file.readline().endswith(b"\n"):
                    raise ValueError(f"it lacks some of the {len(self.batches)} batches that were measured")
            size = file.tell()
            if file.readline() and file.readline():
                raise ValueError(f"it has more than the {len(self.batches)} batches that were measured")
            return size

    def begin(self, about: Mapping[str, Any]) -> None:
        """`about` goes into the summary."""
        self.summary = dict(about)
        with explain_write_errors(self.path):
            if self.batches:
                for name, size in self._sizes.items():
                    os.truncate(self.path / name, size)
            else:
                for name, header in {JOURNAL: "", **HEADERS}.items():
                    write_file(self.path / name, header)
        self.write_summary(finished=False)

    def add(self, batch: Batch) -> None:
        with explain_write_errors(self.path):
            for name, line in {**lines_of(batch), JOURNAL: json.dumps(vars(batch.measured)) + "\n"}.items():
                with (self.path / name).open("ab") as file:
                    file.write(line.encode())
                    file.flush()
                    os.fsync(file.fileno())
        self.batches.append(batch.measured)

    def write_summary(self, finished: bool, rows_read: int | None = None) -> None:
        """`rows_read` counts those that were skipped after the last batch too."""
        figures = summarise(self.batches)
        rows_read = rows_read or (self.batches[-1].rows_read if self.batches else 0)
        figures |= {"finished": finished, "skipped_rows": rows_read - figures["prompts"], "settings": self._settings}
        self.summary = {"format_version": FORMAT_VERSION, **self.summary, **figures}
        with explain_write_errors(self.path):
            write_file(self.path / SUMMARY, json.dumps(self.summary, indent=1) + "\n")
