"""Measures how training bears slow and failing tools. The model is tiny and random, and every turn of its is a call.

python benchmarks/check_tools.py waiting|faults runs/check [--nproc 2]
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).resolve()
TURNS = 4


def sleep() -> str:
    time.sleep(1)
    return "awake"


async def nap() -> str:
    await asyncio.sleep(1)
    return "awake"


def flaky() -> str:
    """One call in ten fails: it hangs, raises, or takes the whole server down."""
    roll = random.random()
    if roll < 0.05:
        time.sleep(3600)
    if roll < 0.09:
        raise RuntimeError("broken")
    if roll < 0.1:
        os._exit(1)
    return "fine"


def call_sleep(text: str) -> list[dict[str, str]]:
    return [{"name": "sleep"}]


def call_nap(text: str) -> list[dict[str, str]]:
    return [{"name": "nap"}]


def call_flaky(text: str) -> list[dict[str, str]]:
    return [{"name": "flaky"}]


def length(response: str) -> float:
    return len(response) / 100


def serve() -> None:
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("check", log_level="CRITICAL")
    for tool in (sleep, nap, flaky):
        server.tool()(tool)
    server.run()


def tiny_model(folder: Path) -> str:
    import transformers

    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return str(folder)


def train(folder: Path, actor: str, nproc: int, iterations: int, episodes: int, **env: Any) -> list[dict[str, float]]:
    config = {
        "exp_name": str(folder),
        "max_iter": iterations,
        "model": {"actor": actor},
        "data": {"train": [{"prompt": f"Task {number}"} for number in range(64)]},
        "env": {"describe_tools": False, "max_turns": TURNS, **env},
        "reward": [{"function": f"{HERE}:length"}],
        "collect": {"n_prompts": episodes // 4, "answers_per_question": 4, "max_new_tokens": 4},
        "eval": {"freq": 0},
        "log": {"ignore_warnings": ["truncation"], "every": 10},
    }
    file = folder.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(config))
    subprocess.run([sys.executable, "-m", "ding_rlhf", "train", file, "--nproc", str(nproc)], check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["waiting", "faults"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nproc", type=int, default=1)
    args = parser.parse_args()
    folder, mcp = args.folder.resolve(), {"check": {"command": sys.executable, "args": [str(HERE), "serve"]}}
    actor = tiny_model(folder / "model")
    if args.check == "waiting":
        served, own = {"mcp": mcp}, {"tools": f"{HERE}:sleep"}
        for kind, tool, source in (("python", "sleep", own), ("mcp-async", "nap", served), ("mcp", "sleep", served)):
            rows = train(folder / kind, actor, args.nproc, 3, 64, parser=f"{HERE}:call_{tool}", **source)
            waited, collected = (
                statistics.median(row[f"time/{key}"] for row in rows) for key in ("env_wait", "ChatCollector")
            )
            print(
                f"{kind} tool: {rows[0]['env/tool_calls']:.0f} calls in {TURNS - 1} turns; "
                f"{waited / (TURNS - 1):.2f} s of waiting a turn, and {collected:.2f} s to collect."
            )
        return
    rows = train(folder / "faults", actor, args.nproc, 20, 16, parser=f"{HERE}:call_flaky", mcp=mcp, timeout=0.5)
    totals = {key: sum(row[key] for row in rows) for key in rows[0] if key.startswith(("env/tool_", "time/iter"))}
    print(f"{len(rows)} iterations finished:", ", ".join(f"{key} {total:.0f}" for key, total in totals.items()))


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
