"""The steps around the trainer, each in a short list: rewards, KL, GAE, evaluation and termination."""

import random

import pytest
import torch

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf import middleware as mw
from ding_rlhf.envs import ChatEnv


def collector(policy, **options):
    return mw.ChatCollector(policy, ChatEnv(tiny.ROWS), 8, 2, **{"max_new_tokens": 5, **options})


def test_every_return_is_the_score_from_one_token_to_the_limit():
    policy = runs.make_policy()
    steps = [collector(policy, stop_ids=range(3, 15)), mw.reward_estimator(lambda prompt: len(prompt))]
    batch = runs.run([*steps, mw.gae_estimator(policy, 1.0, 1.0), mw.multistep_trainer(policy)])[0].train_data
    assert {1, 5} <= set(batch.lengths.tolist())
    assert batch.values[batch.mask].std() > 0.1
    torch.testing.assert_close(batch.returns, batch.scores[:, None] * batch.mask)


def test_the_kl_penalty_comes_off_each_token_and_adapts_toward_its_target():
    def weights(target):
        policy = runs.make_policy()
        policy.reference.hf.transformer.ln_f.weight.mul_(0.5)
        steps = [collector(policy), mw.reward_estimator(runs.vowels), mw.kl_penalty(policy, 0.1, target, horizon=32)]
        contexts = runs.run(steps, 2)
        batch, kl = contexts[0].train_data, contexts[0].train_data.log_probs - contexts[0].train_data.ref_log_probs
        torch.testing.assert_close(batch.rewards, batch.on_last_token(batch.scores) - 0.1 * kl)
        assert contexts[0].metrics["kl/mean"] == pytest.approx(kl.sum().item() / 16)
        return contexts[1].metrics["kl/weight"]

    assert [weights(target) for target in (None, 1e-3, 1e3)] == pytest.approx([0.1, 0.11, 0.09])


def test_rewards_are_penalised_normalised_and_clipped_but_scores_are_not():
    step = mw.reward_estimator(lambda prompt: len(prompt), normalize=True, clip=1.0, missing_eos_penalty=3.0)
    batch = runs.run([collector(runs.make_policy(), stop_ids=range(3, 9)), step])[0].train_data
    assert batch.scores.tolist() == [len(prompt) for prompt in batch.prompts]
    shaped = batch.scores - torch.tensor([3.0 * (reason == "length") for reason in batch.finish_reasons])
    torch.testing.assert_close(batch.rewards.sum(1), ((shaped - shaped.mean()) / shaped.std(correction=0)).clamp(-1, 1))


def test_answers_with_no_reward_leave_the_batch_and_are_counted():
    ctx = runs.run([collector(runs.make_policy()), mw.reward_estimator(lambda level: 5.0 if level else None)])[0]
    assert (ctx.metrics["reward/mean"], ctx.metrics["reward/unscored"]) == (5.0, 6)
    assert (len(ctx.train_data), ctx.left_out_data.column("level")) == (10, [0] * 6)


@pytest.mark.parametrize(
    ("reward", "warning"),
    [(lambda: 0.2, "same reward"), (runs.vowels, "cut off")],
)
def test_a_run_that_cannot_learn_goes_on_with_one_warning(reward, warning, caplog):
    policy = runs.make_policy()
    steps = [*runs.up_to_advantages(policy, reward, max_new_tokens=2), mw.multistep_trainer(policy), mw.health_check()]
    runs.run(steps, 6)
    assert caplog.text.count(warning) == 1


def test_cut_prompts_and_a_sampler_that_is_off_are_warned_of(caplog):
    policy = runs.make_policy()
    collect = mw.ChatCollector(policy, ChatEnv(tiny.ROWS, max_prompt_tokens=2, overlong="cut"), 8, max_new_tokens=2)
    steps = [
        collect,
        mw.reward_estimator(runs.vowels),
        lambda ctx: ctx.train_data.log_probs.add_(1),
        mw.return_estimator(),
    ]
    runs.run([*steps, mw.multistep_trainer(policy), mw.health_check()], 3)
    assert "most prompts were cut" in caplog.text
    assert "far from the learner's" in caplog.text


def test_a_healthy_run_gets_no_warning(caplog):
    policy = runs.make_policy()
    runs.run([*runs.up_to_advantages(policy, stop_ids=range(12, 17)), mw.health_check()], 4)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_evaluation_comes_first_and_last_has_each_row_once_and_changes_no_training_number():
    def train(freq):
        random.seed(0)
        policy = runs.make_policy()
        noisy = [runs.vowels, lambda: random.random()]
        evaluator = mw.interaction_evaluator(policy, ChatEnv(tiny.ROWS), noisy, freq)
        contexts = runs.run([*runs.up_to_advantages(policy, noisy), mw.multistep_trainer(policy), evaluator], 3)
        return contexts, dict(policy.weights())

    contexts, evaluated = train(2)
    assert [ctx.eval_data is not None for ctx in contexts] == [False, True, True]
    assert contexts[0].eval_value is not None
    assert contexts[1].eval_data.rows == tiny.ROWS
    runs.assert_identical(evaluated, train(0)[1])


def test_the_run_ends_at_a_number_of_answers_with_an_evaluation():
    policy = runs.make_policy()
    evaluator = mw.interaction_evaluator(policy, ChatEnv(tiny.ROWS), runs.vowels, 100)
    contexts = runs.run([collector(policy), mw.termination_checker(max_env_step=40), evaluator], None)
    assert [(ctx.env_step, "eval/reward/mean" in ctx.metrics) for ctx in contexts] == [
        (16, False),
        (32, False),
        (48, True),
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mw.multistep_trainer(None, epochs=0), "epochs must be 1 or more, but is 0"),
        (lambda: mw.multistep_trainer(None, batch_size=-1), "batch_size must be 1 or more"),
        (lambda: mw.multistep_trainer(None, critic_warmup_iters=-1), "critic_warmup_iters must be 0 or more"),
        (lambda: mw.multistep_trainer(None, schedule="cosin"), "Unknown schedule 'cosin'. Did you mean 'cosine'"),
        (lambda: mw.supervised_trainer(None, schedule="step"), "Choose from: constant, linear, cosine"),
        (lambda: mw.supervised_trainer(None, warmup_iters=-1), "warmup_iters must be 0 or more"),
        (lambda: mw.example_fetcher(None, [], batch_size=0), "batch_size must be 1 or more"),
        (lambda: mw.supervised_evaluator(None, [], eval_freq=-1), "eval_freq must be 0 or more"),
        (lambda: mw.supervised_evaluator(None, [], max_rows=0), "max_rows must be 1 or more"),
        (lambda: mw.interaction_evaluator(None, None, runs.vowels, n_samples=0), "n_samples must be 1 or more"),
        (lambda: mw.ChatCollector(None, None, n_prompts=0), "n_prompts must be 1 or more"),
        (lambda: mw.dynamic_sampling(n_prompts=4, max_rounds=0), "max_rounds must be 1 or more"),
        (lambda: mw.dynamic_sampling(n_prompts=0), "n_prompts must be 1 or more"),
        (lambda: mw.overlong_penalty(8, buffer=0), "buffer must be 1 or more"),
        (lambda: mw.kl_penalty(None, estimator="k4"), "Unknown estimator 'k4'"),
        (lambda: mw.kl_penalty(None, target=0), "target must be above 0"),
        (lambda: mw.kl_penalty(None, horizon=0), "horizon must be 1 or more"),
        (lambda: mw.reward_estimator(runs.vowels, clip=float("nan")), "clip must be 0 or more, but is nan"),
        (lambda: mw.progress_bar(every=0), "every must be 1 or more"),
        (lambda: mw.CkptSaver(None, "run", keep=0), "keep must be 1 or more"),
    ],
)
def test_a_bad_argument_is_refused_when_the_step_is_made(build, message):
    with pytest.raises(InputError, match=message):
        build()
