"""The whole recipe on two cores: SFT, a reward model, then PPO, judged by a classifier that took no part in it.

    python examples/recipe_imdb.py train_paired.tsv runs/imdb

The file is from acmi-lab/counterfactually-augmented-data (Kaushik, Hovy and Lipton 2020): film reviews, each with a
person's rewrite of the opposite sentiment. The positive one of each pair is preferred.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ding_rlhf.bonus import PPOF, SFT, RewardTrainer
from ding_rlhf.generation import LocalSampler
from ding_rlhf.reward_model import LanguageRewardModel

BASE = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MAX_CHARACTERS = 600
NEW_TOKENS = 24


def read_pairs(file: Path) -> list[dict[str, str]]:
    reviews: dict[str, dict[str, str]] = {}
    with file.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines, delimiter="\t"):
            reviews.setdefault(row["batch_id"], {})[row["Sentiment"]] = row["Text"]
    pairs = [{"chosen": both["Positive"], "rejected": both["Negative"]} for both in reviews.values() if len(both) == 2]
    return [pair for pair in pairs if max(map(len, pair.values())) < MAX_CHARACTERS]


def openings(pairs: list[dict[str, str]]) -> list[str]:
    return [" ".join(text.split()[:5]) for pair in pairs for text in pair.values()]


@torch.no_grad()
def stock_accuracy(folder: Path, pairs: list[dict[str, str]]) -> float:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    scores = [model(**tokenizer(list(pair.values()), padding=True, return_tensors="pt")).logits for pair in pairs]
    return sum(bool(chosen > rejected) for chosen, rejected in scores) / len(pairs)


def judged(folder: Path, prompts: list[str]) -> str:
    texts = LocalSampler(folder).generate(prompts, max_new_tokens=NEW_TOKENS).texts
    scores = torch.tensor(LanguageRewardModel(JUDGE, "POSITIVE").estimate(prompts, texts))
    return f"{scores.mean():.3f} +- {scores.std() / len(scores) ** 0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    pairs = read_pairs(args.pairs)
    random.Random(0).shuffle(pairs)
    held_out, train = pairs[: len(pairs) // 5], pairs[len(pairs) // 5 :]

    texts = [{"text": text} for pair in train for text in pair.values()]
    sft_config = {"max_iter": 40, "model": {"base": BASE}, "data": {"train": texts}, "learning_rate": 1e-4}
    sft = SFT(sft_config, exp_name=args.folder / "sft", resume=True).train().folder / "model"

    reward_config = {"model": {"base": BASE}, "data": {"train": train, "eval": held_out}}
    reward = RewardTrainer(reward_config, exp_name=args.folder / "reward", resume=True).train().folder / "model"

    ppo_config: dict[str, Any] = {
        "max_iter": 25,
        "model": {"actor": sft, "critic": reward},
        "data": {"train": [{"prompt": opening} for opening in openings(train)]},
        "reward": [{"model": reward}],
        "collect": {"n_prompts": 32, "answers_per_question": 1, "max_new_tokens": NEW_TOKENS},
        "learn": {"learning_rate": 5e-5, "kl_penalty_weight": 0.03},
        "eval": {"freq": 0},
        "checkpoint": {"freq": 0},
        "log": {"every": 5, "ignore_warnings": ["truncation"]},
    }
    ppo = PPOF(cfg=ppo_config, exp_name=args.folder / "ppo", resume=True).train().folder / "model"

    report = {
        "pairs trained on, held out": [len(train), len(held_out)],
        "reward model's held-out accuracy, by stock transformers": round(stock_accuracy(reward, held_out), 3),
        "judge's P(positive) after SFT": judged(sft, 3 * openings(held_out)),
        "judge's P(positive) after PPO": judged(ppo, 3 * openings(held_out)),
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
