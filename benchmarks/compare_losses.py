"""Print the GRPO, DPO and reward-model losses of ding_rlhf beside TRL's, on the same model and the same batch.

    pip install trl
    python benchmarks/compare_losses.py

The model is a small random GPT-2 with distilgpt2's tokenizer, in fp32. The reference is a second such model.
"""

from __future__ import annotations

import dataclasses
import tempfile
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset

from ding_rlhf.bonus import DPO, PPOF, RewardTrainer
from ding_rlhf.framework import OnlineRLContext
from ding_rlhf.policy.update import update

PAIRS = [
    {"prompt": "The film was", "chosen": " a delight from start to end", "rejected": " dull", "margin": 0.5},
    {"prompt": "Two twos", "chosen": " make four", "rejected": " make five, or so I hear", "margin": 0.0},
]
END = "<|endoftext|>"


def saved(auto_class: Any, seed: int, folder: str) -> str:
    torch.manual_seed(seed)
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2, num_labels=1, **no_dropout)
    auto_class.from_config(config).save_pretrained(path := f"{folder}/{seed}")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token=END).save_pretrained(path)
    return path


def report(name: str, ours: float, engine: Any, theirs: torch.Tensor, model: Any) -> None:
    theirs.backward()
    prefix = engine.names[0].partition(".hf.")[0]
    gradients = [(engine.gradient(f"{prefix}.hf.{key}"), p.grad) for key, p in model.named_parameters()]
    mine, other = (torch.cat([gradient.flatten() for gradient in side]) for side in zip(*gradients, strict=True))
    gap = (mine - other).norm() / other.norm()
    print(f"{name}: ours {ours:.6f}, TRL {theirs.item():.6f}; gradients differ by {gap:.0e}")


def compare_pairs(name: str, agent: Any, trainer: Any) -> None:
    term = agent.loss.loss_term([agent.loss.encode(row) for row in agent.train_rows])
    loss = update(agent.policy, term, step=False).metrics["loss"]
    batch = trainer.data_collator(list(trainer.train_dataset))
    report(name, loss, agent.policy.engine, trainer.compute_loss(trainer.model, batch), trainer.model)


def compare_grpo(actor: str, reference: Any, arguments: dict[str, Any]) -> None:
    config: dict[str, Any] = {
        "algorithm": "grpo",
        "precision": "fp32",
        "model": {"actor": actor},
        "data": {"train": PAIRS},
    }
    sizes = {"n_prompts": 2, "answers_per_question": 4, "max_new_tokens": 8, "stop_ids": list(range(5000))}
    config |= {"collect": sizes, "reward": [lambda response: len(response)], "exp_name": arguments["output_dir"]}
    agent, ctx = PPOF(cfg=config), OnlineRLContext()
    agent.policy.reference.hf.load_state_dict(reference.state_dict())  # type: ignore[union-attr]
    for name in ("ChatCollector", "reward_estimator", "reference_scorer", "group_estimator"):
        agent.middleware[name](ctx)
    batch = ctx.train_data
    batch = dataclasses.replace(batch, old_log_probs=batch.log_probs + 0.3 * torch.randn(batch.mask.shape))
    term, auxiliary = agent.objective.loss_terms(agent.policy.model, batch)
    metrics = update(agent.policy, term, auxiliary, step=False).metrics
    options = trl.GRPOConfig(loss_type="grpo", beta=0.04, use_bias_correction_kl=False, **arguments)
    trainer = trl.GRPOTrainer(actor, lambda completions, **_: [], options, train_dataset=Dataset.from_list(PAIRS))
    trainer.current_gradient_accumulation_steps = 1
    prompts = trainer.processing_class.pad({"input_ids": batch.prompt_ids}, padding_side="right", return_tensors="pt")
    inputs = {
        "prompt_ids": prompts.input_ids,
        "prompt_mask": prompts.attention_mask,
        "completion_ids": batch.response_ids,
        "completion_mask": batch.mask.long(),
        "advantages": batch.advantages[:, 0],
        "old_per_token_logps": batch.old_log_probs,
        "ref_per_token_logps": batch.ref_log_probs,
    }
    assert prompts.attention_mask.all(), "padding would shift GPT-2's positions in TRL"
    ours = metrics["loss/policy"] + 0.04 * metrics["loss/kl"]
    report("GRPO", ours, agent.policy.engine, trainer.compute_loss(trainer.model, inputs), trainer.model)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        actor, other = (saved(transformers.AutoModelForCausalLM, seed, folder) for seed in (0, 1))
        scorer = saved(transformers.AutoModelForSequenceClassification, 2, folder)
        reference = transformers.AutoModelForCausalLM.from_pretrained(other)
        arguments = {
            "output_dir": folder,
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "report_to": [],
        }
        compare_grpo(actor, reference, arguments)

        plain = [{key: pair[key] for key in ("prompt", "chosen", "rejected")} for pair in PAIRS]
        dpo = DPO({"precision": "fp32", "model": {"base": actor}, "data": {"train": plain}})
        dpo.policy.reference.hf.load_state_dict(reference.state_dict())
        compare_pairs(
            "DPO",
            dpo,
            trl.DPOTrainer(actor, reference, trl.DPOConfig(**arguments), train_dataset=Dataset.from_list(plain)),
        )

        data = {"train": PAIRS, "held_out": 0}
        ours = RewardTrainer({"precision": "fp32", "model": {"base": scorer}, "data": data, "centring_weight": 0.1})
        options = trl.RewardConfig(center_rewards_coefficient=0.1, **arguments)
        compare_pairs("Reward model", ours, trl.RewardTrainer(scorer, options, train_dataset=Dataset.from_list(PAIRS)))


if __name__ == "__main__":
    main()
