import threading

import pytest
import torch

import runs
import tiny
from ding_rlhf.envs import ChatEnv, MultiTurnEnv, Step
from ding_rlhf.errors import InputError
from ding_rlhf.middleware import ChatCollector, gae_estimator, reward_estimator
from ding_rlhf.middleware.reward import EnvReward, add_scores
from ding_rlhf.reward_model import as_reward
from scripted import Scripted, play

ASKED = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.ROWS]


class Countdown:
    """Lasts one to three turns, and pays 1, 2 and 3 for them."""

    def reset(self, row):
        self.left, self.turn = row["level"] + 1, 0

    def step(self, action):
        self.turn += 1
        return Step("more" * self.turn, self.turn, done=self.turn == self.left, counts={"letters": len(action)})


def collect(*more, kind="gpt2", env=None, **options):
    policy = runs.make_policy(kind, tokenizer=tiny.tokenizer(template=tiny.TEMPLATE))
    env = env or MultiTurnEnv(tiny.ROWS, Countdown, shuffle=False, **options)
    collector = ChatCollector(policy, env, 6, 2, max_new_tokens=9, temperature=0.7)
    return policy, runs.run([collector, *(step(policy) for step in more)])[0]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_every_turn_is_sampled_after_the_very_ids_that_are_trained(kind):
    policy, ctx = collect(kind=kind)
    batch = ctx.train_data
    assert batch.env_counts["turns"].tolist() == [1, 1, 2, 2, 3, 3] * 2
    assert ctx.metrics["tokens/env"] + ctx.metrics["tokens/response"] == batch.lengths.sum()
    assert ctx.metrics["env/letters"] == sum(len(t["content"]) for ts in batch.turns for t in ts if t["role"] != "user")
    for row, ids in enumerate(batch.answer_ids()):
        own = batch.mask[row, : len(ids)]
        stock = tiny.stock_log_probs(policy.model.actor.hf, batch.prompt_ids[row], ids, 0.7)
        torch.testing.assert_close(batch.log_probs[row, : len(ids)][own], stock[own], atol=1e-4, rtol=0)
        replies = policy.sampler.chat.decode(torch.tensor(ids)[~own].tolist())
        assert replies == ["", "u:morea:", "u:morea:u:moremorea:"][row // 2 % 3]
    assert 0 < batch.longest_turns().max() <= 9 < batch.mask.sum(1).max()


def test_a_first_turn_is_chat_envs_answer_and_concurrency_changes_nothing():
    single = collect(env=ChatEnv(ASKED, shuffle=False))[1].train_data.answer_ids()
    together, apart = (collect(concurrency=count)[1].train_data.answer_ids() for count in (64, 1))
    assert together == apart
    assert [whole[: len(first)] for whole, first in zip(together, single, strict=True)] == single


@pytest.mark.parametrize(("reward", "final"), [(None, 0), (lambda: 10, 10)])
def test_gae_carries_step_rewards_and_the_final_one_across_turns(reward, final):
    batch = collect(lambda _: reward_estimator(reward), lambda policy: gae_estimator(policy, 1, 1))[1].train_data
    assert batch.scores.tolist() == [final + total for total in [1, 1, 3, 3, 6, 6] * 2]
    assert not batch.rewards[~batch.mask].any()
    to_come = batch.returns[4][batch.mask[4]].round(decimals=3).unique_consecutive()
    assert to_come.tolist() == [final + 6, final + 5, final + 3]


def test_normalised_rewards_sum_to_the_normalised_score_and_keep_their_steps():
    batch = collect(lambda _: reward_estimator(None, normalize=True))[1].train_data
    spread = batch.scores.std(correction=0)
    torch.testing.assert_close(batch.rewards.sum(1), (batch.scores - batch.scores.mean()) / spread)
    torch.testing.assert_close(batch.rewards[4][batch.rewards[4] != 0][:2], torch.tensor([1, 2]) / spread)


def test_an_async_env_poses_its_own_prompt_from_a_seed_that_the_group_shares():
    class Riddle:
        async def reset(self, row, seed):
            return f"riddle {seed}"

        async def step(self, action):
            return Step(done=True)

    sampler = Scripted(["a"])
    prompts = play(MultiTurnEnv(tiny.ROWS[:2], Riddle), sampler, n=2).prompts
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    assert all(any(prompt in seen for seen in sampler.seen) for prompt in prompts)


def test_a_hung_step_ends_its_episode_with_the_worst_score_and_every_env_is_closed():
    closed = []

    class Hangs(Countdown):
        def reset(self, row):
            super().reset(row)
            self.thread = threading.get_ident()

        def step(self, action):
            assert threading.get_ident() == self.thread
            threading.Event().wait(5 * (self.turn == 2))
            return super().step(action)

        def close(self):
            closed.append(self.left)

    batch = play(MultiTurnEnv(tiny.ROWS[:3], Hangs, timeout=0.5), Scripted("abc"))
    assert (batch.finish_reasons, sorted(closed)) == (["stop", "stop", "timeout"], [1, 2, 3])
    assert add_scores(batch, EnvReward(), is_eval=True)["reward/overruns"] == 1
    assert batch.scores.tolist() == [1, 3, 0]
    assert add_scores(batch, as_reward(lambda: 5), is_eval=True)["reward/overruns"] == 1


def test_a_cut_turn_is_counted_wherever_it_comes():
    batch = play(MultiTurnEnv(tiny.ROWS[2:3], Countdown), Scripted(["too long", "too long", "ok"]), max_new_tokens=5)
    assert (batch.finish_reasons, batch.env_counts["cut_turns"].tolist()) == (["stop"], [2])


def test_an_inline_reply_to_a_turn_that_the_model_closed_is_a_turn():
    class Inline:
        def step(self, action):
            return Step("reply", inline=True)

    sampler = Scripted("ab")
    play(MultiTurnEnv(ASKED[:1], Inline, max_turns=2), sampler)
    assert sampler.seen[-1].endswith("a<|end|>\n<|start|>user\nreply<|end|>\n<|start|>assistant\n")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (
            lambda self, action: 1 / 0,
            r"step failed on the given data, row 1: ZeroDivisionError.*test_multi_turn.py, line",
        ),
        (lambda self, action: ("on", 1, False), r"must return a ding_rlhf\.envs\.Step"),
        (lambda self, action: Step(reward=float("nan")), "reward must be a finite number"),
        (lambda self, action: Step({"board": 1}), "observation must be text or a list of messages"),
        (None, r"needs a method step\(action\)"),
    ],
)
def test_a_faulty_env_is_named(step, cause):
    with pytest.raises(InputError, match=cause):
        play(MultiTurnEnv(tiny.ROWS[:1], type("Game", (), {"step": step})), Scripted("a"))
