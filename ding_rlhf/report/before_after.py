"""The evaluation's prompts, each with its answer from before training and from the latest evaluation."""

from __future__ import annotations

from typing import Any

from ding_rlhf.config.files import read_mapping
from ding_rlhf.report.formatting import format_messages, round_to, script_json, spread_indices
from ding_rlhf.report.run import Run
from ding_rlhf.run.evaluation import read_answer_pairs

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
    pairs = sorted(read_answer_pairs(files), key=lambda pair: _gain(*pair))
    if not pairs:
        return {"absent": "The first and the latest evaluation have no prompt in common."}
    gains, shown = [_gain(*pair) for pair in pairs], []
    for place in spread_indices(len(pairs), _MAX_PAIRS):
        before, after = pairs[place]
        pair = {"prompt": format_messages(before["input"]), "order": before["batch_index"]}
        pair |= {"gain": round_to(gains[place]), "before": _format_answer(before), "after": _format_answer(after)}
        max_bytes -= len(script_json(pair))
        if max_bytes < 0:
            break
        shown.append(pair)
    return {
        "iteration": iteration if isinstance(iteration, int) else None,
        "trainingNote": run.training_note,
        "total": len(gains),
        "rose": sum(gain > 0 for gain in gains),
        "fell": sum(gain < 0 for gain in gains),
        "pairs": shown,
    }


def _gain(before: Sample, after: Sample) -> float:
    return 0.0 if before["score"] is None or after["score"] is None else float(after["score"] - before["score"])


def _format_answer(sample: Sample) -> dict[str, Any]:
    text = format_messages(sample.get("turns") or sample.get("output", ""))
    return {"score": round_to(sample["score"]), "text": text}
