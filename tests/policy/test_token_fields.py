"""A per-token field that a middleware puts on the batch reaches the user's loss, token for token."""

import dataclasses

import pytest
import torch

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf import middleware as mw
from ding_rlhf.distributed import hardware
from ding_rlhf.envs import ChatEnv
from ding_rlhf.policy import Objective, reinforce_loss, whole_answers


def collector(policy, **sampling):
    return mw.ChatCollector(policy, ChatEnv(tiny.ROWS), 4, 4, max_new_tokens=7, stop_ids=[3, 4, 5], **sampling)


def token_weights(batch):
    return batch.response_ids % 3 + 0.5


def set_field(ctx):
    ctx.train_data.my_weights = token_weights(ctx.train_data)


def weighted_loss(tokens):
    return tokens.my_weights * reinforce_loss(tokens)


def scale_advantages(ctx):
    ctx.train_data.advantages = ctx.train_data.advantages * token_weights(ctx.train_data)


@pytest.mark.parametrize("how", ["chunked head", "whole answers", "fallback path", "top-p", "dynamic", "overlap"])
def test_weighting_by_a_field_trains_as_weighting_the_advantages_does(how, monkeypatch):
    monkeypatch.setattr(hardware, "_CPU", dataclasses.replace(hardware._CPU, softmax_elements=200))  # a few tokens

    def train(loss, before_reward, before_trainer):
        policy = runs.make_policy(critic=None, token_budget=40, path="plain" if how == "fallback path" else "auto")
        collect = collector(policy, top_p=0.8 if how == "top-p" else 1.0)
        steps = [mw.overlapped(collect) if how == "overlap" else collect, *before_reward]
        steps.append(mw.reward_estimator(lambda response: None if "e" in response else runs.vowels(response)))
        if how == "dynamic":
            steps = [mw.dynamic_sampling(*steps, n_prompts=5)]
        objective = Objective(whole_answers(lambda tokens: loss(tokens)) if how == "whole answers" else loss)
        trainer = mw.multistep_trainer(policy, objective, epochs=2, batch_size=4, adv_norm=False)
        (ctx,) = runs.run([*steps, mw.return_estimator(), *before_trainer, trainer])
        assert len(ctx.train_output) > 2
        assert len(ctx.left_out_data)
        return [[step["loss/policy"], step["learn/grad_norm"]] for step in ctx.train_output]

    found, expected = train(weighted_loss, [set_field], []), train(reinforce_loss, [], [scale_advantages])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_dynamic_sampling_fills_the_field_for_answers_that_left_before_it_was_set():
    reward = mw.reward_estimator(lambda response: runs.vowels(response) if len(response) % 2 else None)
    (ctx,) = runs.run([mw.dynamic_sampling(collector(runs.make_policy()), reward, set_field, n_prompts=4)])
    batch, left_out = ctx.train_data, ctx.left_out_data
    torch.testing.assert_close(batch.my_weights[batch.mask], token_weights(batch)[batch.mask])
    assert left_out.scores.isnan().any()
    assert not left_out.my_weights[left_out.scores.isnan()].any()


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("my_weight", AttributeError, "no field 'my_weights'. Did you mean 'my_weight'"),
        ("entropy", InputError, r"train_data\.entropy clashes with a loss's tokens\.entropy"),
        ("full_log_probs", InputError, "full_log_probs clashes"),
    ],
)
def test_a_misspelt_read_or_a_name_that_the_loss_has_already_is_refused(name, error, message):
    policy = runs.make_policy()

    def set_other_field(ctx):
        setattr(ctx.train_data, name, token_weights(ctx.train_data))

    with pytest.raises(error, match=message):
        runs.run(
            [*runs.up_to_advantages(policy), set_other_field, mw.multistep_trainer(policy, Objective(weighted_loss))]
        )
