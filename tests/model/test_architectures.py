"""Every architecture against the stock forward on one unpadded row, through a real training iteration."""

import copy

import pytest
import torch

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf.distributed import hardware
from ding_rlhf.generation.local.loops import choose_loop, decode_eagerly
from ding_rlhf.middleware import multistep_trainer
from ding_rlhf.model import LanguageVAC, Pair

PAIRS = [
    Pair([5, 6, 7, 8, 0, 9, 10], [11, 12, 13, 14, 15, 16, 0]),
    Pair([3], [4]),
    Pair([5, 6, 7, 8, 0, 9, 10], [20, 21]),
]


def assert_stock(model, batch, log_probs):
    for row, (prompt, answer) in enumerate(zip(batch.prompt_ids, batch.answer_ids(), strict=True)):
        expected = tiny.stock_log_probs(model, prompt, answer, batch.temperature)
        torch.testing.assert_close(log_probs[row, : len(answer)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_sampler_learner_and_reference_equal_the_stock_forward_before_and_after_an_update(kind):
    policy, start, moved = runs.make_policy(kind), tiny.lm(kind), tiny.lm(kind)
    steps = [*runs.up_to_advantages(policy, n_prompts=3, answers=2, temperature=0.5), multistep_trainer(policy)]
    first = runs.run(steps)[0].train_data
    moved.load_state_dict(policy.model.actor.hf.state_dict())
    second = runs.run(steps)[0].train_data
    for model, batch in ((start, first), (moved, second)):
        assert_stock(model, batch, batch.log_probs)
        assert_stock(model, batch, batch.old_log_probs)
        assert_stock(start, batch, batch.ref_log_probs)
    assert (second.log_probs - second.ref_log_probs).abs().max() > 1e-3


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_the_path_is_the_expected_one_and_gives_the_stock_gradients_with_and_without_checkpointing(kind):
    stock = tiny.lm(kind)
    model = LanguageVAC(copy.deepcopy(stock), None, tokenizer=tiny.tokenizer())
    assert model.packed == (choose_loop(model.actor) is decode_eagerly) == (kind in tiny.FAST_PATH)
    sum(tiny.stock_log_probs(stock, *pair).sum() for pair in PAIRS).backward()
    for model.actor.checkpointing in (False, True):
        model.zero_grad()
        model(PAIRS, "compute_actor", chunk_loss=lambda log_probs, *_: log_probs.sum()).loss.backward()
        for (name, ours), theirs in zip(model.actor.hf.named_parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(
                ours.grad, theirs.grad, atol=5e-4, rtol=1e-3, msg=lambda text, n=name: f"{n}: {text}"
            )


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe", "bloom", "mamba"])
def test_bf16_trains_with_sampler_and_learner_in_step(kind):
    policy = runs.make_policy(kind, precision="bf16")
    ctx = runs.run([*runs.up_to_advantages(policy, n_prompts=3), multistep_trainer(policy)])[0]
    assert (policy.engine.steps, ctx.metrics["policy/sampler_gap"] < 0.05) == (1, True)


def test_a_model_that_fails_in_bf16_runs_in_fp32_under_auto_and_is_refused_otherwise(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "_has_bf16", lambda device: True)
    sizes = {"d_model": 32, "num_layers": 1, "attention_heads": 4, "ffn_dim": 32, "pad_token_id": 1}
    policy = runs.make_policy(tiny.lm("xglm", **sizes), precision="auto")
    runs.run([*runs.up_to_advantages(policy, n_prompts=1), multistep_trainer(policy)])
    assert "runs in fp32" in caplog.text
    with pytest.raises(InputError, match="cannot run in bf16"):
        runs.make_policy(tiny.lm("xglm", **sizes), precision="bf16")
