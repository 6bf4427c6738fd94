"""SmolLM2-135M-Instruct learns by RL to use a calculator behind an MCP server. Prints its held-out success.

python examples/learn_calculator.py runs/calculator

Brief SFT comes first. It shows the form of a call on small numbers, where half the demonstrations do without the tool.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

from ding_rlhf.bonus import PPOF, SFT
from ding_rlhf.tasks.catalog import task_config

SYSTEM_PROMPT = "You have a calculator."  # SFT teaches the one tool, so its schema need not lengthen every prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args, began = parser.parse_args(), time.monotonic()
    shared = {"seed": args.seed, "system_prompt": SYSTEM_PROMPT, "checkpoint": {"freq": 0}}
    sft = {
        "exp_name": args.folder / "sft",
        "model": {"base": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": f"{task_config('calculator').parent / 'problems.py'}:demonstrations"},
        "learn": {"batch_size": 4, "learning_rate": 2e-4},
    }
    taught = SFT(shared | sft).train().folder / "model"
    rl = {
        "max_iter": args.iterations,
        "env": {"describe_tools": False},
        "eval": {"freq": args.iterations},
        "log": {"rollouts": True},
    }
    folder = PPOF("calculator", model=taught, cfg=shared | rl, exp_name=args.folder / "rl").train().folder
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for name, row in (("After SFT", metrics[0]), ("After RL", metrics[-1])):
        print(
            f"{name}: {row['eval/reward/mean']:.0%} of {row['eval/data/rows']} held-out problems right, with "
            f"{row['eval/env/tool_calls']:.0f} tool calls, of which {row['eval/env/tool_faults']:.0f} failed."
        )
    print(f"It took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
