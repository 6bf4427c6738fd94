"""Times `ding-rlhf report` on a made-up run with many logged answers, and gives the page's size."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ding_rlhf.strict_json import json_line

SENTENCE = "the model should answer this question with care because it matters “so”"
WORDS = SENTENCE.split()


def answer(rng: np.random.Generator, mean_tokens: int) -> dict[str, object]:
    """A line as PPO logs it, less `iter`."""
    size = int(rng.integers(mean_tokens // 4, mean_tokens * 7 // 4))
    tokens = [f" {word}" for word in rng.choice(WORDS, size)]
    log_probs, noise = -rng.exponential(2, size), rng.normal(0, 0.3, (3, size))
    numbers = {
        "log_probs": log_probs,
        "ref_log_probs": log_probs - noise[0],
        "values": noise[1],
        "advantages": noise[2],
    }
    return {
        "prompt": [{"role": "user", "content": " ".join(rng.choice(WORDS, 100))}],
        "response": "".join(tokens),
        "reward": rng.random(),
        "reward_parts": {},
        "finish_reason": "stop",
        "prompt_ids": rng.integers(50_000, size=128),
        "response_ids": rng.integers(50_000, size=size),
        **{name: values.astype(np.float32) for name, values in numbers.items()},
        "tokens": tokens,
    }


def write_run(folder: Path, iterations: int, answers: int, mean_tokens: int) -> None:
    rng = np.random.default_rng(0)
    lines = [json_line(answer(rng, mean_tokens))[1:] for _ in range(answers)]
    names = ["reward/mean", "kl/mean", "policy/entropy", "length/mean", *(f"other/{number}" for number in range(50))]
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "rollouts.jsonl").open("w") as rollouts:
        for iteration in range(1, iterations + 1):
            metrics.write(json_line({"iter": iteration, **{name: rng.random() for name in names}}))
            rollouts.writelines(f'{{"iter": {iteration}, {line}' for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--answers", type=int, default=250, help="of an iteration")
    parser.add_argument("--tokens", type=int, default=256, help="of an answer, on average")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_run(Path(name), options.iterations, options.answers, options.tokens)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "ding_rlhf", "report", name], check=True, stdout=subprocess.DEVNULL)
        print(f"{time.perf_counter() - began:.1f} s")
        for file in sorted(Path(name).iterdir()):
            print(f"{file.name:<16}{file.stat().st_size / 1e6:10.1f} MB")


if __name__ == "__main__":
    main()
