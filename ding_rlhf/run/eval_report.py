"""An evaluation's batch as the files of eval/, in training and on its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.evaluation import summarize
from ding_rlhf.run.eval_files import write_report, write_samples
from ding_rlhf.run.records import eval_samples, plain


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
