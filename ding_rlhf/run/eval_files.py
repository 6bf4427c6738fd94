"""The files of an eval/ folder."""

from __future__ import annotations

import csv
import io
import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ding_rlhf.atomic_files import write_file
from ding_rlhf.data.readers.json_text import parse_document
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.errors import InputError
from ding_rlhf.evaluation.summary import Samples

FORMAT_VERSION = 1  # of summary.json and comparison.json


def write_samples(folder: Path, samples: Samples) -> None:
    write_json(folder / "samples.json", samples)
    names, text = list(dict.fromkeys(name for sample in samples for name in sample)), io.StringIO()
    csv.writer(text).writerows([names, *([_cell(sample.get(name)) for name in names] for sample in samples)])
    write_file(folder / "samples.csv", text.getvalue(), encoding="utf-8-sig")


def write_report(path: Path, report: Mapping[str, Any]) -> dict[str, Any]:
    write_json(path, versioned := {"format_version": FORMAT_VERSION, **report})
    return versioned


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, ensure_ascii=False, indent=1))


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
