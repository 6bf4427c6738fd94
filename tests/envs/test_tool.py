import threading
import time
from collections import Counter

import pytest

import tiny
from ding_rlhf.data import DemonstrationSet, encode_demonstration
from ding_rlhf.data.messages import said
from ding_rlhf.data.tool_turns import answering, calling
from ding_rlhf.envs import ToolEnv
from ding_rlhf.errors import InputError, ResourceError
from ding_rlhf.middleware.collector import answer_metrics
from ding_rlhf.tools import Toolbox, parse_hermes
from scripted import Scripted, hermes, play

ROWS = [{"prompt": "q"}]
ASK = "<|start|>assistant\n"


def echo(text: str, times: int = 1) -> str:
    """Say it back."""
    return text * times


def spans(sampler, batch, own):
    ids = batch.response_ids[0, : batch.lengths[0]][batch.mask[0, : batch.lengths[0]] == own]
    return sampler.chat.decode(ids.tolist(), specials=True)


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("qwen", "<|start|>user\n<tool_response>hi</tool_response>"),
        ("llama", '<|start|>ipython\n"hi"'),
        ("smol", "<|start|>tool\nhi"),
        ("gemma", "<|start|>user\n<tool_response>\nhi\n</tool_response>"),
    ],
)
def test_each_template_offers_the_tools_and_an_episode_has_the_tokens_that_sft_trains(template, reply):
    written = {
        "qwen": hermes("echo", text="hi").replace("\n", ""),
        "llama": '{"name": "echo", "parameters": {"text": "hi"}}',
    }
    call = written.get(template, hermes("echo", text="hi"))
    sampler, env = Scripted([call, "done"], template), ToolEnv(ROWS, [echo])
    batch = play(env, sampler)
    assert sampler.seen[0].count("Say it back.") == 1
    assert spans(sampler, batch, own=True) == f"{call}<|end|>done<|end|>"
    assert spans(sampler, batch, own=False) == f"\n{reply}<|end|>\n{ASK}"
    assert (batch.prompts, batch.responses, batch.finish_reasons) == (["q"], [f"{call}\ndone"], ["stop"])
    assert batch.turns == [[said("assistant", call), answering("echo", "hi"), said("assistant", "done")]]

    turns = [said("user", "q"), calling("echo", {"text": "hi"}), answering("echo", "hi"), said("assistant", "done")]
    (shown,) = DemonstrationSet([{"messages": turns, "tools": env.toolbox.schemas}])
    ids, trained = encode_demonstration(sampler.chat, shown)
    assert ids == batch.prompt_ids[0] + batch.answer_ids()[0]
    assert trained[len(batch.prompt_ids[0]) :] == batch.mask[0].tolist()


def test_thinking_that_the_template_would_strip_stays_in_the_models_input():
    sampler = Scripted([f"<think>hm</think>{hermes('echo', text='a')}"] * 2 + ["done"])
    batch = play(ToolEnv(ROWS, [echo]), sampler)
    whole = sampler.chat.decode(batch.prompt_ids[0] + batch.answer_ids()[0], specials=True)
    assert [whole.startswith(seen) and seen.count("<think>hm") for seen in sampler.seen] == [0, 1, 2]


def test_every_fault_becomes_a_bounded_message_and_a_count():
    def crash():
        raise KeyError("lost")

    def hang():
        threading.Event().wait(5)

    calls = [
        "<tool_call>{</tool_call>",
        hermes("eco"),
        hermes("crash"),
        hermes("hang"),
        hermes("echo", text="x", times=10**7),
    ]
    env = ToolEnv(
        ROWS,
        Toolbox([echo, crash, hang], timeout=0.5),
        max_observation_tokens=120,
        call_reward=lambda call, result: -bool(result.fault),
    )
    batch = play(env, Scripted(["".join(calls), "done"]))
    told = [turn["content"] for turn in batch.turns[0][1:-1]]
    causes = ["not valid JSON", "Did you mean 'echo'?", "KeyError: 'lost'", "within 0.5 s", "[9999880 more characters]"]
    assert [cause in text for cause, text in zip(causes, told, strict=True)] == [True] * 5
    assert max(map(len, told)) == 120 + len(f"... {causes[-1]}")
    metrics = answer_metrics(batch, Counter())
    assert [metrics[f"env/tool_faults/{kind}"] for kind in ("malformed", "unknown", "error", "timeout")] == [1] * 4
    assert (metrics["env/tool_calls"], metrics["env/tool_faults"], metrics["env/cut"]) == (5, 4, 1)
    assert batch.step_rewards[0, len("".join(calls))] == batch.env_scores[0] == -4


def test_max_turns_counts_generations_and_the_last_calls_are_not_run():
    batch = play(ToolEnv(ROWS, [echo], max_turns=3), Scripted([hermes("echo", text="a")] * 3))
    assert (batch.env_counts["turns"], batch.env_counts["tool_calls"], batch.finish_reasons) == (3, 2, ["max_turns"])
    assert batch.mask[0, -1]
    assert batch.env_scores.isnan().all()


def test_a_result_is_cut_to_the_context_and_the_episode_ends_when_none_fits():
    sampler = Scripted([hermes("echo", text="a", times=400)] * 2, context=400)
    batch = play(ToolEnv(ROWS, [echo], describe_tools=False), sampler, max_new_tokens=100)
    assert batch.turns[0][1]["content"].endswith("more characters]")
    assert (batch.env_counts["turns"], batch.finish_reasons) == (2, ["context"])


def test_the_env_closes_a_turn_that_the_limit_cut():
    sampler = Scripted([hermes("echo", text="long"), "ok"], "smol")
    batch = play(ToolEnv(ROWS, [echo]), sampler, max_new_tokens=20)
    assert spans(sampler, batch, own=False).startswith("<|end|>\n<|start|>tool\nError: the tool call is malformed")


def test_inline_results_follow_a_stop_string_inside_the_turn():
    def parser(text):
        return [{"name": "echo", "arguments": {"text": text}}] if text.endswith("?") else []

    sampler = Scripted(["who? me", "you"])
    play(ToolEnv(ROWS, [echo], parser=parser, inline_results="[{result}]"), sampler, stop_strings=["?"])
    assert sampler.seen[-1].endswith(f"{ASK}who?[who?]")


def test_a_template_whose_calls_no_parser_reads_is_refused():
    template = tiny.CHAT_TEMPLATES["qwen"].replace("{{ c.function | tojson }}", "<function={{ c.function.name }}>")
    with pytest.raises(InputError, match=r"Set env\.parser"):
        play(ToolEnv(ROWS, [echo]), Scripted(["done"], template))


def test_a_slow_tool_stalls_no_other_episode():
    others_are_done = threading.Event()

    def wait():
        return others_are_done.wait(20)

    def say(seen):
        if "slow" in seen:
            return "done" if "<tool_response>" in seen else hermes("wait")
        if seen.count("<tool_response>") < 3:
            return hermes("echo", text="a")
        others_are_done.set()
        return "done"

    batch = play(ToolEnv([{"prompt": "slow"}, {"prompt": "fast"}], [echo, wait]), Scripted(say))
    assert batch.turns[0][1]["content"] == "true"


@pytest.mark.parametrize("option", ["parser", "call_reward"])
def test_a_parser_or_call_reward_that_blocks_times_its_episode_out_and_stalls_no_other(option):
    release = threading.Event()

    def block_on(text):
        return "slow" in text and release.wait(20)

    def say(seen):
        return "done" if "<tool_response>" in seen else hermes("echo", text="slow" if "slow" in seen else "fast")

    functions = {
        "parser": lambda text: block_on(text) or parse_hermes(text),
        "call_reward": lambda call, result: block_on(result.text),
    }
    rows, tools = [{"prompt": "slow"}, {"prompt": "fast"}], Toolbox([echo], timeout=1)
    batch = play(ToolEnv(rows, tools, shuffle=False, **{option: functions[option]}), Scripted(say))
    release.set()
    assert batch.finish_reasons == ["timeout", "stop"]


@pytest.mark.parametrize(("raised", "error_class"), [(ConnectionError, ResourceError), (KeyError, InputError)])
def test_a_call_rewards_exception_is_classed_like_a_rewards(raised, error_class):
    def price(call, result):
        raise raised("lost")

    with pytest.raises(error_class, match=rf"env.call_reward failed: {raised.__name__}.*at test_tool.py, line"):
        play(ToolEnv(ROWS, [echo], call_reward=price), Scripted([hermes("echo", text="a"), "done"]))


def test_a_parser_that_returns_no_list_is_refused():
    with pytest.raises(InputError, match="must return a list of ToolCall"):
        play(ToolEnv(ROWS, [echo], parser=lambda text: text), Scripted(["done"]))


def test_64_episodes_wait_together_and_concurrency_bounds_them():
    everyone, inside, most = threading.Barrier(64), [], []

    def meet():
        return everyone.wait(20)

    def count():
        inside.append(1)
        time.sleep(0.02)
        most.append(len(inside))
        inside.pop()

    batch = play(ToolEnv(ROWS * 16, [meet], describe_tools=False), Scripted([hermes("meet"), "done"]), n=4)
    assert sorted(int(turns[1]["content"]) for turns in batch.turns) == list(range(64))
    play(ToolEnv(ROWS * 2, [count], concurrency=2), Scripted([hermes("count"), "done"]), n=4)
    assert (len(most), max(most) <= 2) == (8, True)
