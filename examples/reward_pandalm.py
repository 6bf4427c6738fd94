"""Train a reward model with the defaults on PandaLM's test set, holding a fifth out by prompt.

    python examples/reward_pandalm.py testset-v1.json runs/pandalm

The file is from WeOpenML/PandaLM, whose three annotators voted on each pair of answers. A pair needs two votes for
the same answer to be used.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ding_rlhf.bonus import RewardTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", default="distilbert/distilgpt2")
    args = parser.parse_args()
    rows, pairs = json.loads(args.file.read_bytes()), []
    for row in rows:
        votes = [row[f"annotator{number}"] for number in (1, 2, 3)]
        for winner in (number for number in (1, 2) if votes.count(number) >= 2):
            chosen, rejected = (str(row[f"response{number}"]) for number in (winner, 3 - winner))  # some are booleans
            pairs.append(
                {"instruction": row["instruction"], "input": row["input"], "chosen": chosen, "rejected": rejected}
            )
    print(f"{len(pairs)} of {len(rows)} pairs have a winner.")
    config = {"model": {"base": args.base}, "data": {"train": pairs, "held_out": 0.2}}
    folder = RewardTrainer(config, exp_name=args.folder).train().folder
    print((folder / "eval" / "summary.json").read_text())


if __name__ == "__main__":
    main()
