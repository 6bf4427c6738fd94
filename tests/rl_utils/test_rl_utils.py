import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf import rl_utils as rl

shares = st.floats(0, 1)


def textbook_gae(rewards, values, gamma, lam):
    advantages, running, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        running = reward + gamma * next_value - value + gamma * lam * running
        advantages.insert(0, running)
        next_value = value
    return advantages


@given(st.integers(0, 999), st.integers(1, 70), shares, shares, shares)
def test_gae_equals_the_textbook_loop_over_the_models_own_tokens(seed, width, gamma, lam, density):
    rng = torch.Generator().manual_seed(seed)
    rewards, values = torch.randn(2, 5, width, generator=rng, dtype=torch.float64)
    mask = torch.rand(5, width, generator=rng) < density  # holes stand for tool output
    advantages, returns = rl.gae(rewards, values, mask, gamma, lam)
    for row, own in enumerate(mask):
        expected = textbook_gae(rewards[row][own].tolist(), values[row][own].tolist(), gamma, lam)
        assert advantages[row][own].tolist() == pytest.approx(expected, abs=1e-9)
    torch.testing.assert_close(returns, (advantages + values) * mask)
    assert not advantages[~mask].any()


@pytest.mark.parametrize("values", [[], [3.0], [0.2] * 8, [1e6 + 0.1] * 7])
def test_whitening_gives_exact_zeros_when_there_is_nothing_to_tell_apart(values):
    padded = torch.tensor([[*values, 9.0]])
    assert rl.whiten(padded, torch.tensor([[True] * len(values) + [False]])).tolist() == [[0.0] * (len(values) + 1)]


def test_whitening_looks_only_inside_the_mask():
    whitened = rl.whiten(torch.tensor([[1.0, 3.0, math.nan]]), torch.tensor([[True, True, False]]))
    assert whitened[0].tolist() == pytest.approx([-1, 1, 0])


def test_k1_and_k3_average_to_the_true_kl():
    policy, reference = torch.randn(2, 20, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    true = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (policy, reference)))
    for estimator in ("k1", "k3"):
        torch.testing.assert_close((policy.exp() * rl.kl_estimate(policy, reference, estimator)).sum(), true)
    torch.testing.assert_close(rl.kl_estimate(policy, reference, "k2"), (policy - reference) ** 2 / 2)


def test_a_log_ratio_of_200_gives_finite_losses_and_gradients():
    log_probs, other = torch.tensor([-200.0, 0.0], requires_grad=True), torch.tensor([0.0, -200.0])
    loss = rl.kl_estimate(log_probs, other, "k3") + rl.ppo_policy_loss(log_probs, other, -torch.ones(2), 0.2)[0]
    loss.sum().backward()
    assert loss.isfinite().all()
    assert log_probs.grad.isfinite().all()


@given(st.floats(-2, 2), st.floats(-3, 3), st.floats(0.05, 0.5))
def test_the_policy_loss_is_the_papers(log_ratio, advantage, clip):
    ratio = math.exp(log_ratio)
    expected = -min(ratio * advantage, min(max(ratio, 1 - clip), 1 + clip) * advantage)
    loss, _ = rl.ppo_policy_loss(torch.tensor([log_ratio]), torch.zeros(1), torch.tensor([advantage]), clip)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_the_clip_holds_only_moves_in_the_advantages_direction():
    log_probs = torch.tensor([0.5, 0.5, -0.5, -0.5], requires_grad=True)
    loss, held = rl.ppo_policy_loss(log_probs, torch.zeros(4), torch.tensor([1.0, -1.0, 1.0, -1.0]), 0.2)
    loss.sum().backward()
    assert held.tolist() == (log_probs.grad == 0).tolist() == [True, False, False, True]


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    values, old, returns = torch.tensor([[1.0, 1.0], [0.0, 0.0], [1.0, -1.0]])
    assert rl.ppo_value_loss(values, old, returns, 0.2).tolist() == pytest.approx([0.8**2 / 2, 2.0])
    assert rl.ppo_value_loss(values, old, returns, None).tolist() == [0.0, 2.0]


def test_schedules():
    assert [rl.rate_factor("linear", i, 6, warmup=2) for i in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert [rl.rate_factor("cosine", i, 2) for i in (1, 2)] == pytest.approx([1, 0.5])
    assert rl.rate_factor("constant", 9, 9) == 1


def test_running_moments_are_those_of_everything_seen():
    numbers, moments = torch.randn(50, generator=torch.Generator().manual_seed(0)) * 3 + 7, rl.RunningMoments()
    for part in numbers.split(7):
        moments.update(part)
    torch.testing.assert_close(moments.normalize(numbers), (numbers - numbers.mean()) / numbers.std(correction=0))


def test_explained_variance():
    returns = torch.tensor([1.0, 2.0, 4.0])
    assert [rl.explained_variance(values, returns) for values in (returns, returns / 2)] == pytest.approx([1, 0.75])
    assert rl.explained_variance(returns, torch.ones(3)) == 0
