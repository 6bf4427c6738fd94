"""Time iterations of ding_rlhf beside TRL's on the same job. Prints a JSON line for each.

    pip install trl==1.12.0        # the last release that has PPO
    python benchmarks/against_trl.py ppo_short ppo_chat [--data FOLDER]
    pip install --upgrade trl
    python benchmarks/against_trl.py grpo_math [--data FOLDER]

Each side runs in a process of its own, one right after the other, with the same environment, precision and prompts.
The figure is the median time of the iterations after the first.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from workloads import JOBS, Job, measure, ratios, set_up


def read_prompts(job: Job, data: Path | None) -> list[Any]:
    if data:
        with (data / job.data_file).open(encoding="utf-8") as lines:
            return [json.loads(line)["prompt"] for line in lines]
    rng = random.Random(0)
    words = ["the", "a", "story", "film", "about", "people", "who", "write", "explain", "why", "city", "and", "is"]
    return [" ".join(rng.choices(words, k=rng.choice(job.prompt_tokens))) for _ in range(256)]


def prepare(job: Job, data: Path | None, folder: Path) -> Job:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from ding_rlhf.distributed.hardware import compute_dtype, default_device

    is_bf16 = compute_dtype(job.precision, default_device()) == torch.bfloat16
    job = dataclasses.replace(job, precision="bf16" if is_bf16 else "fp32", scorer=str(folder / "scorer"))
    if job.algorithm == "ppo":
        torch.manual_seed(0)
        scorer = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1, pad_token_id=job.unused_id)
        scorer.save_pretrained(job.scorer)
        AutoTokenizer.from_pretrained(job.model).save_pretrained(job.scorer)
    set_up(folder, job, read_prompts(job, data))
    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=list(JOBS))
    parser.add_argument("--data", type=Path, help="folder of the workloads' prompt files; default: made-up prompts")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="of both sides")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    args = parser.parse_args()
    if args.iterations < 2:
        parser.error("--iterations must be at least 2: the first is not counted")
    for name in args.workloads:
        job = dataclasses.replace(JOBS[name], precision=args.precision, iterations=args.iterations)
        with tempfile.TemporaryDirectory() as folder:
            with ProcessPoolExecutor(1) as elsewhere:  # a child's peak memory starts from its parent's
                job = elsewhere.submit(prepare, job, args.data, Path(folder)).result()
            sides = {side: measure(Path(folder), side) for side in ("trl", "ding_rlhf")[args.alone :]}
        compared = {} if args.alone else ratios(sides["ding_rlhf"], sides["trl"])
        print(json.dumps({"workload": name, "precision": job.precision} | compared | sides), flush=True)


if __name__ == "__main__":
    main()
