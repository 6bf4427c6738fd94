import pytest

import tiny
from ding_rlhf import InputError
from ding_rlhf.envs import ChatEnv
from ding_rlhf.generation import LocalSampler, SamplingParams

PARAMS = SamplingParams(max_new_tokens=118)  # leaves 10 tokens of the context for a prompt


@pytest.fixture(scope="module")
def sampler():
    return LocalSampler(tiny.lm(), tiny.tokenizer(bos=True, template=tiny.TEMPLATE))


def texts(sampler, draws):
    return [sampler.chat.decode(draw.ids, specials=True) for draw in draws]


def test_each_epoch_has_every_row_once_in_a_new_order_and_the_last_draw_is_partial(sampler):
    env, codes = ChatEnv(tiny.ROWS, max_epochs=2), []
    while not env.exhausted:
        codes += [draw.row.columns["code"] for draw in env.draw(5, sampler, SamplingParams())[0]]
    assert sorted(codes[:8]) == sorted(codes[8:]) == [row["code"] for row in tiny.ROWS]
    assert codes[:8] != codes[8:]


def test_overlong_prompts_lose_their_oldest_turns_and_then_their_start_and_are_counted(sampler, caplog):
    turns = [{"role": role, "content": text} for role, text in (("user", "old"), ("assistant", "ok"), ("user", "new"))]
    env = ChatEnv([{"prompt": "short"}, {"prompt": "0123456789abc"}, {"prompt": turns}], shuffle=False, overlong="cut")
    draws, counts = env.draw(3, sampler, PARAMS)
    assert texts(sampler, draws) == ["<bos>short", "<bos>456789abc", "<bos>u:new<eos>a:"]
    assert counts == {"cut": 2}
    assert "row 2 has 14 tokens" in caplog.text


def test_overlong_prompts_can_be_skipped_but_not_all_of_them(sampler):
    rows = [{"prompt": "abc"}, {"prompt": "abcdef"}]
    draws, counts = ChatEnv(rows, shuffle=False, max_prompt_tokens=4, overlong="skip").draw(2, sampler, PARAMS)
    assert (texts(sampler, draws), counts) == (["<bos>abc"] * 2, {"skipped": 1})
    for epochs in (None, 1):
        with pytest.raises(InputError, match="all were skipped"):
            ChatEnv(rows, max_prompt_tokens=2, overlong="skip", max_epochs=epochs).draw(1, sampler, PARAMS)


def test_a_prompt_drawn_again_or_for_evaluation_gets_other_answers(sampler):
    env, params = ChatEnv([{"prompt": "abc"}]), SamplingParams(max_new_tokens=12)
    draws, _ = env.draw(2, sampler, params)
    batches = [env.play(sampler, draws, 2, params, stream) for stream in ("train", "eval")]
    assert batches[0].group_ids.tolist() == [0, 0, 1, 1]
    assert len({tuple(ids) for batch in batches for ids in batch.answer_ids()}) == 8
