"""Judge a model trained on the sentiment task, with stock transformers and none of this package.

    python examples/check_sentiment.py runs/sentiment-1/model dizoo/sentiment/eval.jsonl

It samples 16 tokens after each prompt, and prints the mean P(positive) and the KL from the starting model.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 16


def log_probs(model: Any, ids: torch.Tensor, prompt_length: int) -> torch.Tensor:
    logits = model(ids, attention_mask=torch.ones_like(ids), logits_to_keep=ids.shape[1] - prompt_length + 1).logits
    return logits[:, :-1].log_softmax(-1).gather(2, ids[:, prompt_length:, None])[..., 0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="JSON Lines with a `prompt` column")
    parser.add_argument("--start", default="distilbert/distilgpt2", help="the model that training began from")
    parser.add_argument("--samples", type=int, default=2, help="answers to each prompt")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer, judge_tokenizer = AutoTokenizer.from_pretrained(args.model), AutoTokenizer.from_pretrained(JUDGE)
    model, start = (AutoModelForCausalLM.from_pretrained(name) for name in (args.model, args.start))
    judge, end = AutoModelForSequenceClassification.from_pretrained(JUDGE), tokenizer.eos_token_id
    with args.prompts.open(encoding="utf-8") as lines:
        prompts = [tokenizer(json.loads(line)["prompt"]).input_ids for line in lines] * args.samples
    positive, kl = [], []
    for length in sorted(set(map(len, prompts))):  # prompts of one length need no padding
        for rows in torch.tensor([ids for ids in prompts if len(ids) == length]).split(64):
            options = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": end}
            ids = model.generate(rows, attention_mask=torch.ones_like(rows), **options)
            ended = (ids[:, length:] == end).long()
            real = ended.cumsum(1) - ended == 0
            kl.append(((log_probs(model, ids, length) - log_probs(start, ids, length)) * real).sum(1))
            texts = judge_tokenizer(
                tokenizer.batch_decode(ids, skip_special_tokens=True), padding=True, return_tensors="pt"
            )
            positive.append(judge(**texts).logits.softmax(1)[:, judge.config.label2id["POSITIVE"]])
    for name, parts in (("P(positive)", positive), ("KL in nats", kl)):
        values = torch.cat(parts)
        print(f"{name}: {values.mean():.3f} +- {values.std() / len(values) ** 0.5:.3f} over {len(values)} answers")


if __name__ == "__main__":
    main()
