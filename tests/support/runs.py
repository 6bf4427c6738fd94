"""Helpers for tests that train."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import tiny
from ding_rlhf.envs import ChatEnv
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.middleware import ChatCollector, gae_estimator, kl_penalty, reward_estimator
from ding_rlhf.model import LanguageVAC
from ding_rlhf.policy import LanguagePolicy
from ding_rlhf.policy.update import update


def vowels(response):
    return sum(map(response.count, "aeiou")) / 4


def make_policy(actor="gpt2", critic="shared", learning_rate=1e-3, tokenizer=None, grad_norm=1.0, **options):
    actor = tiny.lm(actor) if isinstance(actor, str) else actor
    model = LanguageVAC(actor, critic, tokenizer=tokenizer or tiny.tokenizer(), **{"precision": "fp32", **options})
    if critic == "shared":  # it starts at zero, which would hide faults
        model.critic.weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    return LanguagePolicy(model, learning_rate, grad_norm=grad_norm)


def run(steps, iterations=1):
    """The context of each iteration."""
    contexts = []
    with Task().start(OnlineRLContext()) as task:
        for step in [*steps, contexts.append]:
            task.use(step)
        task.run(iterations)
    return contexts


def up_to_advantages(policy, reward=vowels, rows=tiny.ROWS, n_prompts=5, answers=3, kl=0.05, **sampling):
    collector = ChatCollector(policy, ChatEnv(rows), n_prompts, answers, **{"max_new_tokens": 9, **sampling})
    return [collector, reward_estimator(reward), kl_penalty(policy, kl), gae_estimator(policy)]


def backward(policy, batch, objective, *more_terms):
    """Compute the objective's gradient on a batch, without an optimizer step."""
    return update(policy, [*more_terms, *objective.loss_terms(policy.model, batch)], step=False)


def gradients(policy):
    return {name: policy.engine.gradient(name).clone() for name in policy.engine.names}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def untimed(folder, without=()):
    """The metrics, less those that differ between equal runs."""
    left_out = ("time/", "tokens/per_second", *without)
    return [
        {k: v for k, v in row.items() if not k.startswith(left_out)} for row in lines(Path(folder, "metrics.jsonl"))
    ]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
