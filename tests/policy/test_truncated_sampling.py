"""Training with top-p, top-k, a repetition penalty or a minimum length, on a vocabulary small enough to enumerate."""

import collections
import copy
import dataclasses

import pytest
import torch
import transformers

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf import middleware as mw
from ding_rlhf.envs import ChatEnv, MultiTurnEnv, Step
from ding_rlhf.generation import SamplingParams
from ding_rlhf.generation.servers import ServerPool
from ding_rlhf.policy import Objective, reinforce_loss, sequence_sum

VOCAB, LIMIT, PROMPT, EOS, DRAWS = 6, 3, [3, 4], 0, 3000
SETTINGS = {
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.7},
    "repetition_penalty": {"repetition_penalty": 1.6},
    "min_new_tokens": {"min_new_tokens": 2},
    "all": {"top_k": 4, "top_p": 0.9, "repetition_penalty": 1.3, "min_new_tokens": 1, "temperature": 0.7},
}


def small_policy(**options):
    stock = tiny.lm(spread=0.15, vocab_size=VOCAB)
    return stock, runs.make_policy(copy.deepcopy(stock), None, tokenizer=tiny.tokenizer(characters="abc"), **options)


def next_token_distribution(stock, answer, params):
    """By transformers' own logits processors."""
    processors = [
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_new_tokens, EOS),
        transformers.TemperatureLogitsWarper(float(params.temperature)),
        transformers.TopKLogitsWarper(params.top_k or VOCAB),
        transformers.TopPLogitsWarper(params.top_p),
    ]
    ids = torch.tensor([[*PROMPT, *answer]])
    penalise = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
    logits = penalise(ids.unique()[None], stock(input_ids=ids).logits[:, -1])  # autograd would count a repeat twice
    return transformers.LogitsProcessorList(processors)(ids, logits)[0].softmax(0)


def every_answer(stock, params, answer=(), probability=1.0):
    """Each answer that can be drawn, with its probability as a function of the weights."""
    if len(answer) == LIMIT or answer[-1:] == (EOS,):
        return {answer: probability}
    found = {}
    for token, share in enumerate(next_token_distribution(stock, answer, params)):
        if share > 0:
            found |= every_answer(stock, params, (*answer, token), probability * share)
    return found


def reward(answer):
    return sum((place + 1) * (token - 2.5) for place, token in enumerate(answer)) / 5


def sample(policy, answers, **settings):
    collector = mw.ChatCollector(policy, ChatEnv([{"prompt": "ab"}]), 1, answers, max_new_tokens=LIMIT, **settings)
    return runs.run([collector])[0].train_data


@pytest.mark.parametrize(("name", "path"), [*((name, "auto") for name in SETTINGS), ("all", "plain")])
def test_the_expected_update_is_the_exact_gradient_of_the_expected_reward(name, path):
    stock, policy = small_policy(path=path)
    exact = every_answer(stock, SamplingParams(**SETTINGS[name]))
    batch = sample(policy, DRAWS, **SETTINGS[name])
    drawn = list(map(tuple, batch.answer_ids()))
    counts = collections.Counter(drawn)
    assert counts.keys() <= exact.keys()
    assert sum(abs(counts[answer] / DRAWS - share.item()) for answer, share in exact.items()) / 2 < 0.1

    # Each distinct answer once, weighted by its probability. One too rare to have been drawn is left out of both sides.
    batch = batch.select([drawn.index(answer) for answer in counts])
    shares = torch.stack([exact[answer] for answer in counts])
    assert shares.sum() > 0.98
    torch.testing.assert_close(batch.masked_log_probs.sum(1), shares.detach().log(), atol=1e-4, rtol=0)
    terms = shares * torch.tensor([reward(answer) for answer in counts])
    (-terms.sum()).backward()
    expected = {f"actor.hf.{key}": weight.grad for key, weight in stock.named_parameters()}
    batch.advantages = len(batch) * terms.detach()[:, None] * batch.mask
    for objective in (Objective(aggregation=sequence_sum), Objective(reinforce_loss, sequence_sum)):
        runs.backward(policy, batch, objective)
        torch.testing.assert_close(runs.gradients(policy), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_the_kl_stays_between_the_whole_softmaxes(estimator):
    _, policy = small_policy()
    steps = [
        mw.ChatCollector(policy, ChatEnv([{"prompt": "ab"}]), 1, 8, max_new_tokens=LIMIT, **SETTINGS["all"]),
        mw.reward_estimator(lambda response: 1.0),
        mw.kl_penalty(policy, 5.0, estimator=estimator),
        mw.advantage_estimator(lambda batch: batch.rewards.sum(1) * 0),
        mw.multistep_trainer(policy, Objective(kl_weight=5.0, kl_estimator=estimator)),
    ]
    (ctx,) = runs.run(steps)
    assert (ctx.train_data.masked_log_probs - ctx.train_data.log_probs).abs().max() > 0.2
    for name in ("kl/mean", "loss/kl", "learn/grad_norm", "policy/sampler_gap"):
        assert ctx.metrics[name] == pytest.approx(0, abs=1e-4), name


def test_a_later_step_keeps_the_mask_that_drew_each_token():
    stock, policy = small_policy()
    batch = sample(policy, 12, top_k=2)
    moved = tiny.lm(seed=5, vocab_size=VOCAB)
    policy.model.actor.hf.load_state_dict(moved.state_dict())
    found = policy.log_probs(batch)
    for row, answer in enumerate(batch.answer_ids()):
        ids = torch.tensor([[*PROMPT, *answer[:-1]]])
        then, now = (model(input_ids=ids).logits[0, len(PROMPT) - 1 :] for model in (stock, moved))
        kept = now.masked_fill(then < then.topk(2).values[:, 1:], -torch.inf).log_softmax(1)
        torch.testing.assert_close(found[row, : len(answer)], kept[range(len(answer)), answer], atol=1e-5, rtol=0)


class Echo:
    def step(self, action):
        return Step(f"again {len(action)}", 1.0)


@pytest.mark.parametrize("overlap", [False, True])
def test_turns_minibatches_and_overlap_all_use_the_distribution_that_drew_the_token(overlap):
    policy = runs.make_policy(learning_rate=0, tokenizer=tiny.tokenizer(template=tiny.TEMPLATE), token_budget=60)
    env = MultiTurnEnv(tiny.ROWS, Echo, max_turns=3)
    collector = mw.ChatCollector(policy, env, 3, 2, max_new_tokens=5, stop_ids=[4, 5], **SETTINGS["all"])
    trainer = mw.multistep_trainer(policy, batch_size=2, epochs=2)
    steps = [mw.overlapped(collector) if overlap else collector, mw.reward_estimator(None), mw.gae_estimator(policy)]
    (ctx,) = runs.run([*steps, trainer])
    batch = ctx.train_data
    assert (batch.masked_log_probs - batch.log_probs)[batch.mask].mean() > 0.1
    torch.testing.assert_close(
        policy.log_probs(batch)[batch.mask], batch.masked_log_probs[batch.mask], atol=1e-4, rtol=0
    )
    assert ctx.metrics["policy/approx_kl"] == pytest.approx(0, abs=1e-6)
    assert ctx.metrics.get("policy/importance_weight", 1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("server", ["vllm", "sglang", "llama_cpp"])
@pytest.mark.parametrize("name", ["top_k", "top_p", "repetition_penalty", "min_new_tokens"])
def test_a_server_is_refused_since_it_gives_no_masks(server, name):
    with pytest.raises(InputError, match=name):
        ServerPool(server, "http://127.0.0.1:1").check_supported(SamplingParams(**SETTINGS[name], for_training=True))


def test_a_custom_sampler_that_gives_no_masks_is_refused(monkeypatch):
    _, policy = small_policy()
    complete = policy.sampler.complete
    monkeypatch.setattr(
        policy.sampler,
        "complete",
        lambda asked, params: complete(asked, dataclasses.replace(params, for_training=False)),
    )
    with pytest.raises(InputError, match="gives no sampling masks"):
        sample(policy, 2, top_k=2)


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}])
def test_greedy_decoding_is_refused_for_training(greedy):
    with pytest.raises(InputError, match="nothing would be learnt"):
        sample(small_policy()[1], 2, **greedy)
