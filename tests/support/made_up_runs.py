"""Run folders with made-up contents, and readers of the HTML report that is drawn from them."""

import json
import re
from pathlib import Path

import yaml

from ding_rlhf.strict_json import json_line

HOSTILE = '</script><img src=x onerror="window.hit=1"><b>%{x}&amp; {{ 7*7 }} $x$ <!--<script>'


def metrics(iterations=40, **more):
    """Return a healthy run's rows of metrics. Each of `more` adds a metric, as a function of the iteration."""
    rows = [{"iter": 0, "eval/reward/mean": 0.1, "eval/kl/mean": 0.0, "time/eval": 9.0}]
    for n in range(1, iterations + 1):
        rise = n / (n + 10)
        row = {"iter": n, "env_step": 8 * n, "reward/mean": rise, "kl/mean": 5 * rise, "policy/entropy": 3 - rise}
        row |= {"length/mean": 20, "time/iter": 4.0, "time/ChatCollector": 3.0, "time/multistep_trainer": 1.0}
        row |= {"time/limit_gflops": 300.0, "time/share_of_limit/iter": 0.5}
        row |= {"eval/reward/mean": rise, "eval/kl/mean": 5 * rise} if n % 10 == 0 else {}
        rows.append(row | {key: value(n) for key, value in more.items()})
    return rows


def rollout(iteration=1, tokens=("good", " film"), reward=1.0, prompt="Say:", **more):
    """Return a row of rollouts.jsonl."""
    size = len(tokens)
    return {
        "iter": iteration,
        "prompt": prompt,
        "response": "".join(tokens),
        "reward": reward,
        "reward_parts": {},
        "finish_reason": "stop",
        "response_ids": list(range(size)),
        "log_probs": [-1.0] * size,
        "ref_log_probs": [-1.25] * size,
        "advantages": [0.5, -0.5] * (size // 2) + [0.5] * (size % 2),
        "tokens": list(tokens),
    } | more


def write(folder, rows=None, rollouts=None, config=None, samples=None):
    """Write a run folder and return its path. `samples` are (prompt, score before training, score after)."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(map(json_line, metrics() if rows is None else rows)))
    if rollouts is not None:
        (folder / "rollouts.jsonl").write_text("".join(map(json_line, rollouts)))
    if config is not None:
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "versions.json").write_text('{"format_version": 1, "stage": "rl"}')
    for side, name in enumerate(("samples_before", "samples") if samples else ()):
        (folder / "eval").mkdir(exist_ok=True)
        saved = [
            {"input": prompt, "output": f"{name} to {prompt}", "score": scores[side], "batch_index": number}
            for number, (prompt, *scores) in enumerate(samples)
        ]
        (folder / "eval" / f"{name}.json").write_text(json.dumps(saved))
    return folder


def data_of(page):
    """Return the JSON data that a report embeds."""
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(page).read_text(encoding="utf-8"))[1])


def words_of(page):
    """Return the markup of a report's body, without its scripts."""
    return Path(page).read_text(encoding="utf-8").partition("<body>")[2].partition("<script")[0]


def answers_of(page):
    """Return every answer that a report embeds for its first run."""
    return [answer for iteration in data_of(page)["answers"][0]["iterations"] for answer in iteration["answers"]]
