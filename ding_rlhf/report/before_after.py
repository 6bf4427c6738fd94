"""The evaluation's prompts, answered before training and at the latest evaluation."""

from __future__ import annotations

import json
from typing import Any

from ding_rlhf.config.files import read_mapping
from ding_rlhf.report.run import Run
from ding_rlhf.report.shorten import as_messages, embedded, rounded, spread
from ding_rlhf.run.evaluation import read_samples

_MOST = 200


def before_after(run: Run, room: int) -> dict[str, Any]:
    """Pairs of about `room` bytes, spread from the largest gain to the largest loss; or why there are none."""
    before, after, summary = (run.folder / "eval" / f"{name}.json" for name in ("samples_before", "samples", "summary"))
    if not (before.exists() and after.exists()):
        if run.config.get("eval.freq") and not run.iterations:
            return {"absent": "The first evaluation has not finished yet."}
        how = "start one with eval.freq above 0" if run.stage else "use interaction_evaluator and eval_logger"
        return {"absent": f"The run has saved no answers from before training. To have them, {how}."}
    iteration = read_mapping(summary).get("iter") if summary.exists() else None
    if iteration == 0:
        return {"absent": "So far the run has been evaluated only before training."}
    if isinstance(iteration, int) and any(at < iteration for at in run.new_scales):
        return {"absent": "The scoring has changed since the evaluation before training, so the two do not compare."}
    old, new = _by_prompt(read_samples(before)), _by_prompt(read_samples(after))
    pairs = sorted(((old[key], new[key]) for key in old if key in new), key=_gain)
    if not pairs:
        return {"absent": "The first and the latest evaluation have no prompt in common."}
    shown = []
    for place in spread(len(pairs), _MOST):
        first, last = pairs[place]
        pair = {
            "prompt": as_messages(first["input"]),
            "order": first["batch_index"],
            "gain": rounded(_gain(pairs[place])),
        }
        pair |= {"before": _answer(first), "after": _answer(last)}
        if (room := room - len(embedded(pair))) < 0:
            break
        shown.append(pair)
    gains = list(map(_gain, pairs))
    return {
        "iteration": iteration if isinstance(iteration, int) else None,
        "trainingNote": run.training_note,
        "total": len(pairs),
        "rose": sum(gain > 0 for gain in gains),
        "fell": sum(gain < 0 for gain in gains),
        "pairs": shown,
    }


def _by_prompt(samples: list[dict[str, Any]]) -> dict[tuple[int, str], dict[str, Any]]:
    """Each prompt's first answer."""
    return {(sample["batch_index"], json.dumps(sample["input"])): sample for sample in reversed(samples)}


def _gain(pair: tuple[dict[str, Any], dict[str, Any]]) -> float:
    before, after = (sample["score"] for sample in pair)
    return 0.0 if before is None or after is None else float(after - before)


def _answer(sample: dict[str, Any]) -> dict[str, Any]:
    return {"score": rounded(sample["score"]), "text": as_messages(sample.get("turns") or sample.get("output", ""))}
