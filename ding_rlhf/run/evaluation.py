"""The files of an eval/ folder."""

from __future__ import annotations

import csv
import io
import json
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ding_rlhf.atomic_files import write_file, write_json
from ding_rlhf.data.readers.json_text import parse_document
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation import summarize
from ding_rlhf.evaluation.summary import Samples
from ding_rlhf.strict_json import plain

FORMAT_VERSION = 1  # of summary.json and comparison.json


def write_samples(folder: Path, samples: Samples) -> None:
    write_json(folder / "samples.json", samples)
    names, text = list(dict.fromkeys(name for sample in samples for name in sample)), io.StringIO()
    csv.writer(text).writerows([names, *([_cell(sample.get(name)) for name in names] for sample in samples)])
    write_file(folder / "samples.csv", text.getvalue(), encoding="utf-8-sig")


def write_report(path: Path, report: Mapping[str, Any]) -> dict[str, Any]:
    write_json(path, versioned := {"format_version": FORMAT_VERSION, **report})
    return versioned


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    start = unicodedata.normalize("NFKC", value.lstrip()[:1])  # some spreadsheets take the full-width signs too
    return f"'{value}" if start in tuple("=+-@") or value.startswith(("\t", "\r")) else value


def read_samples(path: Path) -> list[dict[str, Any]]:
    samples = parse_document(read_text(path), str(path))
    if not isinstance(samples, list) or not samples:
        raise InputError(f"{path} must hold an array of samples, as an evaluation writes it.")
    for number, sample in enumerate(samples, 1):
        if not isinstance(sample, dict) or "input" not in sample or type(sample.get("batch_index")) is not int:
            raise InputError(f"{path}, sample {number}: it needs an 'input', and a whole number as 'batch_index'.")
        score = sample.get("score", "")
        if score is not None and not (type(score) in (int, float) and abs(score) < 1e38):
            raise InputError(f"{path}, sample {number}: its 'score' must be a finite number or null.")
    return samples


if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch


def write_evaluation(
    folder: Path, batch: EpisodeBatch | None, heading: Mapping[str, Any], pass_score: float
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the samples and the summary. A supervised stage has no batch, and so only the `heading`."""
    samples, summary = [], plain(heading)
    if batch is not None:
        samples = _samples(batch)
        write_samples(folder, samples)
        summary |= summarize(samples, pass_score)
    return samples, write_report(folder / "summary.json", summary)


def _samples(batch: EpisodeBatch) -> list[dict[str, Any]]:
    """A part's `key` is extra_<part>/<key>, and also extra_<key> if nothing else has that name."""
    samples, notes = eval_samples(batch), batch.score_notes or [{}] * len(batch)
    noted = list(dict.fromkeys(name for note in notes for name in note))
    keys = {name: name.partition("/")[2] or name for name in [*batch.score_parts, *noted]}
    uses = Counter(keys.values())
    for row, (sample, note) in enumerate(zip(samples, notes, strict=True)):
        sample |= {"turns": plain(batch.turns[row])} if batch.turns else {}
        sample |= {f"extra_{name}": note.get(name, sample.get(f"extra_{name}")) for name in noted}
        sample |= {f"extra_{key}": sample[f"extra_{name}"] for name, key in keys.items() if uses[key] == 1}
    return samples


def eval_samples(batch: EpisodeBatch) -> list[dict[str, Any]]:
    assert batch.scores is not None
    groups, first_rows = batch.group_ids.tolist(), dict[int, int]()
    return [
        plain({
            "input": batch.prompts[row],
            "output": batch.responses[row],
            "score": batch.scores[row],
            "data_source": batch.rows[row].get("data_source"),
            "batch_index": group,
            "sample_index": row - first_rows.setdefault(group, row),
            **{f"extra_{name}": part[row] for name, part in batch.score_parts.items()},
        })
        for row, group in enumerate(groups)
    ]  # fmt: skip


UNTRAINED = "is the untrained model: no later evaluation scored higher than the one before training."


@dataclass(frozen=True)
class Selection:
    iteration: int | None
    value: float | None  # higher is better
    scale: str  # changes with the reward and the evaluation

    @classmethod
    def read(cls, folder: Path) -> Selection | None:
        """None where the file is missing or damaged. A resume then scores the model again."""
        try:
            return cls(**json.loads((folder / "selection.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_file(folder / "selection.json", json.dumps(asdict(self), indent=1) + "\n")
