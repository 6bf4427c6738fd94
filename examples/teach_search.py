"""Teaches SmolLM2-135M-Instruct the search task's form by SFT, without which it earns no reward to learn from.

python examples/teach_search.py xquad runs/search-sft

The first folder is one that dizoo.search.squad made. Each demonstration searches for the question as it stands.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import yaml
from transformers import AutoTokenizer

from ding_rlhf.bonus import SFT
from ding_rlhf.data import ChatFormat, PromptSet
from ding_rlhf.data.messages import as_messages
from ding_rlhf.tasks.catalog import task_config
from ding_rlhf.user_code import load_file

CONFIG = task_config("search")
TASK = yaml.safe_load(CONFIG.read_text())
MODEL = TASK["model"]["actor"]


def demonstrations(data: Path, count: int) -> Iterator[dict[str, str]]:
    """The two turns are rows of their own, so that the passage between them is not trained."""
    server = load_file(CONFIG.with_name("server.py"))
    search = server.searcher(server.read_passages(str(data / "passages.jsonl")), top=1)
    chat = ChatFormat(AutoTokenizer.from_pretrained(MODEL), system_prompt=TASK["system_prompt"])
    rows = list(PromptSet(data / "train.jsonl"))
    for number, row in enumerate(random.Random(0).sample(rows, min(count, len(rows)))):
        question, answer = row.columns["question"], row.columns["answers"][0]
        asked = chat.render(as_messages(chat.add_system_prompt(row.prompt)), add_generation_prompt=True)
        call, found = f"<search>{question}</search>", search(question)
        if number % 3 == 0:  # copying the question is soon learned
            yield {"prompt": asked, "completion": call}
        if answer in found:
            told = TASK["env"]["inline_results"].replace("{result}", found)
            yield {"prompt": asked + call + told, "completion": f"<answer>{answer}</answer>"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--questions", type=int, default=72)
    args = parser.parse_args()
    config = {
        "exp_name": args.folder,
        "model": {"base": MODEL},
        "data": {"train": list(demonstrations(args.data, args.questions))},
        "learn": {"batch_size": 4, "learning_rate": 2e-4},
        "checkpoint": {"freq": 0},
    }
    print(f"The model is in {SFT(config).train().folder / 'model'}.")


if __name__ == "__main__":
    main()
