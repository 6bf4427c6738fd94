import dataclasses

import pytest
import torch

import runs
import tiny
from ding_rlhf import InputError, RunError
from ding_rlhf.middleware import multistep_trainer
from ding_rlhf.policy import Objective, ReferenceText


def moved_batch(policy):
    """As in a later epoch: ratios and values are off far enough for both clips to hold some tokens."""
    batch = runs.run(runs.up_to_advantages(policy, temperature=0.8, stop_ids=[3, 4, 5]))[0].train_data
    noise = torch.randn(2, *batch.mask.shape, generator=torch.Generator().manual_seed(0)) * 0.3
    return dataclasses.replace(batch, old_log_probs=batch.log_probs + noise[0], values=batch.values + noise[1])


def plain_ppo_loss(actor, critic, batch):
    losses = []
    for row, (prompt, answer) in enumerate(zip(batch.prompt_ids, batch.answer_ids(), strict=True)):
        ids, own = torch.tensor([prompt + answer]), slice(len(prompt) - 1, -1)
        old, advantage, old_value, target = (
            field[row, : len(answer)] for field in (batch.old_log_probs, batch.advantages, batch.values, batch.returns)
        )
        policy = torch.distributions.Categorical(logits=actor(ids).logits[0, own] / batch.temperature)
        ratio = (policy.log_prob(torch.tensor(answer)) - old).exp()
        value = critic.score(critic.base_model(ids)[0][0, own])[:, 0]
        held = old_value + (value - old_value).clamp(-0.2, 0.2)
        value_loss = torch.max((value - target) ** 2, (held - target) ** 2) / 2
        surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        losses.append(-surrogate - 0.1 * policy.entropy() + 0.5 * value_loss)
    return torch.cat(losses).mean()


@pytest.mark.parametrize("path", ["auto", "plain"])
@pytest.mark.parametrize("token_budget", [1, 40, 4096])
def test_the_gradient_is_plain_ppos_for_any_micro_batch_size(token_budget, path):
    policy = runs.make_policy("gpt2", tiny.classifier("llama"), token_budget=token_budget, path=path)
    batch, actor, critic = moved_batch(policy), tiny.lm("gpt2"), tiny.classifier("llama")
    metrics = runs.backward(policy, batch, Objective(entropy_weight=0.1)).metrics
    loss = plain_ppo_loss(actor, critic, batch)
    loss.backward()
    expected = {f"actor.hf.{name}": p.grad for name, p in actor.named_parameters()}
    expected |= {f"critic.hf.{name}": p.grad for name, p in critic.model.named_parameters()}
    expected["critic.head.weight"] = critic.score.weight.grad
    found = runs.gradients(policy)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=2e-5, rtol=1e-4)
    logged = metrics["loss/policy"] - 0.1 * metrics["policy/entropy"] + 0.5 * metrics["loss/value"]
    assert logged == pytest.approx(loss.item(), abs=1e-5)
    assert 0.1 < metrics["policy/clip_fraction"] < 0.5


def test_steps_equal_torchs_adamw_with_one_clip_over_all_gradients():
    policy = runs.make_policy(learning_rate=1e-2, grad_norm=0.1)
    copies = {name: policy.engine.read(name, "weight").clone() for name in policy.engine.names}
    optimizer, batch = torch.optim.AdamW(copies.values(), lr=1e-2, weight_decay=0), moved_batch(policy)
    for _ in range(3):
        runs.backward(policy, batch, Objective())
        for name, gradient in runs.gradients(policy).items():
            copies[name].grad = gradient
        assert policy.step() == pytest.approx(torch.nn.utils.clip_grad_norm_(copies.values(), 0.1).item(), rel=1e-5)
        optimizer.step()
    torch.testing.assert_close(dict(policy.model.named_parameters()), copies)


def test_bf16_moves_as_many_weights_as_fp32_at_a_tiny_rate():
    def moved(precision):
        policy = runs.make_policy("llama", learning_rate=1e-6, precision=precision)
        before = {name: weight.clone() for name, weight in policy.weights("actor.hf.model.layers")}
        ctx = runs.run([*runs.up_to_advantages(policy), multistep_trainer(policy)])[0]
        assert policy.model.actor.hf.dtype == policy.reference.hf.dtype == policy.model.compute_dtype
        assert abs(ctx.metrics["kl/mean"]) < 0.1
        return sum(int((weight != before[name]).sum()) for name, weight in policy.weights("actor.hf.model.layers"))

    assert moved("bf16") == pytest.approx(moved("fp32"), rel=0.01)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("kind", "dropout"), [("gpt2", ["attn_pdrop", "resid_pdrop", "embd_pdrop"]), ("llama", ["attention_dropout"])]
)
def test_dropout_stays_off_so_the_first_ratio_is_one_and_the_first_kl_zero(kind, dropout, checkpointing):
    policy = runs.make_policy(
        tiny.lm(kind, **dict.fromkeys(dropout, 0.5)).train(), gradient_checkpointing=checkpointing
    )
    policy.model.train()
    ctx = runs.run([*runs.up_to_advantages(policy), multistep_trainer(policy, batch_size=8)])[0]
    assert ctx.metrics["kl/mean"] == pytest.approx(0, abs=1e-5)
    assert ctx.train_output[0]["policy/approx_kl"] < 1e-9 < ctx.train_output[1]["policy/approx_kl"]


def test_a_gradient_that_is_not_finite_skips_its_step_and_a_run_of_them_stops_training(caplog):
    policy = runs.make_policy()
    before = {name: weight.clone() for name, weight in policy.weights()}
    steps = [*runs.up_to_advantages(policy), lambda ctx: ctx.train_data.advantages.mul_(torch.nan)]
    with pytest.raises(RunError, match="not finite in 8 steps") as raised:
        runs.run([*steps, multistep_trainer(policy)], 10)
    assert raised.value.exit_code == 1
    runs.assert_identical(dict(policy.weights()), before)
    assert "skipped" in caplog.text


def test_reference_text_adds_the_stock_language_model_gradient():
    policy, stock, text = (
        runs.make_policy(),
        tiny.lm(),
        ReferenceText([{"text": "some text"}], weight=0.3, batch_size=2),
    )
    batch = moved_batch(policy)
    runs.backward(policy, batch, Objective())
    alone = runs.gradients(policy)
    loss = runs.backward(policy, batch, Objective(), text.loss_term(policy.model, step=0)).metrics["loss/ptx"]
    ids = torch.tensor([[*tiny.tokenizer()("some text").input_ids, 0]])
    expected = stock(ids, labels=ids).loss
    (0.3 * expected).backward()
    assert loss == pytest.approx(expected.item())
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(
            policy.engine.gradient(f"actor.hf.{name}") - alone[f"actor.hf.{name}"], parameter.grad
        )


def test_frozen_weights_stay_and_a_frozen_actor_is_warned_of(caplog):
    policy = runs.make_policy(tiny.lm().requires_grad_(False))
    assert "no trainable weights" in caplog.text
    runs.run([*runs.up_to_advantages(policy), multistep_trainer(policy)])
    runs.assert_identical(policy.model.actor.hf.state_dict(), tiny.lm().state_dict())
    with pytest.raises(InputError, match="no trainable weights"):
        runs.make_policy(tiny.lm().requires_grad_(False), critic=None)


def test_the_update_computes_its_gradient_inside_a_callers_no_grad():
    policy = runs.make_policy()
    batch = moved_batch(policy)
    runs.backward(policy, batch, Objective())
    expected = runs.gradients(policy)
    with torch.no_grad():
        runs.backward(policy, batch, Objective())
    runs.assert_identical(runs.gradients(policy), expected)


@pytest.mark.parametrize("setting", [{"batch_size": 0}, {"max_tokens": 1}])
def test_reference_text_that_would_have_no_tokens_is_refused(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        ReferenceText([{"text": "some text"}], weight=0.3, **setting)
