"""The evaluation's prompts, each with its answer from before training and from the latest evaluation."""

from __future__ import annotations

import json
from typing import Any

from ding_rlhf.config.files import read_mapping
from ding_rlhf.report.formatting import format_messages, round_to, script_json, spread_indices
from ding_rlhf.report.run import Run
from ding_rlhf.run.evaluation import read_samples

_MAX_PAIRS = 200
Sample = dict[str, Any]  # one answer, as the run's evaluation stores it


def before_after(run: Run, max_bytes: int) -> dict[str, Any]:
    """Return pairs of answers, spread from the largest gain to the largest loss; or under "absent", why not."""
    files = run.folder.eval
    if not (files.samples_before.exists() and files.samples.exists()):
        if run.config.get("eval.freq") and not run.iterations:
            return {"absent": "The first evaluation has not finished yet."}
        how = "start one with eval.freq above 0" if run.stage else "use interaction_evaluator and eval_logger"
        return {"absent": f"The run has saved no answers from before training. To have them, {how}."}
    iteration = read_mapping(files.summary).get("iter") if files.summary.exists() else None
    if iteration == 0:
        return {"absent": "So far the run has been evaluated only before training."}
    if isinstance(iteration, int) and any(at < iteration for at in run.new_scales):
        return {"absent": "The scoring has changed since the evaluation before training, so the two do not compare."}
    old, new = _first_answers(read_samples(files.samples_before)), _first_answers(read_samples(files.samples))
    gains = {prompt: _gain(old[prompt], new[prompt]) for prompt in old if prompt in new}
    if not gains:
        return {"absent": "The first and the latest evaluation have no prompt in common."}
    ranked, shown = sorted(gains, key=gains.__getitem__), []
    for prompt in (ranked[place] for place in spread_indices(len(ranked), _MAX_PAIRS)):
        before, after = old[prompt], new[prompt]
        pair = {"prompt": format_messages(before["input"]), "order": before["batch_index"]}
        pair |= {"gain": round_to(gains[prompt]), "before": _format_answer(before), "after": _format_answer(after)}
        max_bytes -= len(script_json(pair))
        if max_bytes < 0:
            break
        shown.append(pair)
    return {
        "iteration": iteration if isinstance(iteration, int) else None,
        "trainingNote": run.training_note,
        "total": len(gains),
        "rose": sum(gain > 0 for gain in gains.values()),
        "fell": sum(gain < 0 for gain in gains.values()),
        "pairs": shown,
    }


def _first_answers(samples: list[Sample]) -> dict[tuple[int, str], Sample]:
    """Return each prompt's first answer, by the prompt's index and text."""
    return {(sample["batch_index"], json.dumps(sample["input"])): sample for sample in reversed(samples)}


def _gain(before: Sample, after: Sample) -> float:
    return 0.0 if before["score"] is None or after["score"] is None else float(after["score"] - before["score"])


def _format_answer(sample: Sample) -> dict[str, Any]:
    text = format_messages(sample.get("turns") or sample.get("output", ""))
    return {"score": round_to(sample["score"]), "text": text}
