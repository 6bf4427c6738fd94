import itertools
import os
import signal
import sys
from pathlib import Path

import pytest

import launching
import runs
import tiny
from ding_rlhf.atomic_files import lock_folder
from ding_rlhf.bench.rollout import timing
from ding_rlhf.bench.rollout.results import Measurement, summarise
from ding_rlhf.bonus import PPOF
from ding_rlhf.generation import LocalSampler
from ding_rlhf.tasks import catalog as tasks
from rollout_files import FILES, PROMPTS, answers, bench, contents, details, summary, table, write_prompts


@pytest.fixture
def config(config):
    write_prompts(PROMPTS)
    del config["reward"]
    config["collect"] |= {"answers_per_question": 3, "stop_ids": list(range(3, 12))}
    config["max_iter"] = 1
    launching.write(config)
    return config


def test_one_pass_gives_paddlenlps_files_with_the_last_partial_batch(config):
    printed = bench()
    assert [[prompt for prompt, _ in batch] for batch in answers()] == [PROMPTS[:4], PROMPTS[4:8], PROMPTS[8:]]
    for index, (overall, dispersed, detail) in enumerate(zip(table(FILES[0]), table(FILES[1]), details(), strict=True)):
        groups, seconds = dispersed["rollout_lengths"], overall["completion_time"]
        flat = list(itertools.chain(*groups))
        speed = {"throughput_tokens_per_sec": sum(flat) / seconds}
        assert len(set(flat)) > 1
        assert list(overall.items()) == [
            *{"batch_index": index, "min_response_tokens": min(flat), "max_response_tokens": max(flat)}.items(),
            *{"avg_response_tokens": sum(flat) / (3 * len(groups)), "total_response_tokens": sum(flat)}.items(),
            *{"group_max_response_tokens": list(map(max, groups)), "completion_time": seconds, **speed}.items(),
        ]
        assert list(dispersed.items()) == [
            *{"batch_index": index, "rollout_lengths": groups, "min_length": list(map(min, groups))}.items(),
            *{"max_length": list(map(max, groups)), "avg_length": [sum(group) / 3 for group in groups]}.items(),
            *{"completion_time": seconds, **speed}.items(),
        ]
        for each in detail:
            assert [list(answer) for answer in each.pop("rollouts")] == [["response", "token_length"]] * 3
            assert each == {"batch_index": index, "prompt_text": each["prompt_text"], "total_time": seconds, **speed}
    found = summary()
    assert (found["format_version"], found["finished"], found["answers"], found["failed_requests"]) == (1, True, 30, 0)
    for batch in runs.lines("run/rollout_batches.jsonl"):
        assert len(batch["first_token"]) == len(batch["ended"]) == sum(map(len, batch["lengths"]))
        assert 0 < max(batch["first_token"]) < max(batch["ended"]) <= batch["seconds"]
    assert f"{found['throughput_tokens_per_sec']:.1f} tokens/s" in printed
    assert all(words in printed for words in ("Time to first token", "Latency", "p99", "lost to the longest"))


GAME = """
from ding_rlhf.envs import Step


class Game:
    def reset(self, row):
        return None

    def step(self, action):
        return Step("go on", reward=1.0)
"""


@pytest.mark.parametrize("extra", [{}, {"env": {"use": "game.py:Game", "max_turns": 2}}])
def test_the_answers_are_those_of_a_first_training_iteration(extra, config):
    Path("game.py").write_text(GAME)
    write_prompts([[{"role": "user", "content": prompt}] for prompt in ["a" * 50, *PROMPTS[:3]]])
    config |= {"chat_template": tiny.TEMPLATE, "system_prompt": "be brief", "seed": 3, **extra}
    config |= {"reward": {"function": "rewards.py:vowels"}, "log": {"rollouts": True}, "eval": {"freq": 0}}
    config["data"] |= {"max_prompt_tokens": 30, "overlong": "cut", "shuffle": False}
    PPOF(cfg=config | {"exp_name": "trained"}).train()
    bench(source=launching.write(config))
    (batch,), trained = answers(), runs.lines("trained/rollouts.jsonl")
    expected = [(each["response"], sum(each.get("mask", [1] * len(each["response_ids"])))) for each in trained]
    assert [tuple(answer.values()) for _, group in batch for answer in group] == expected
    assert (batch[1][0], summary()["cut_prompts"]) == (PROMPTS[0], 1)
    assert len(runs.lines("run/rollout_batches.jsonl")[0]["latency"]) == 12
    assert (summary()["time_to_first_token"] is None) == bool(extra)


def test_a_group_whose_reset_gives_an_overlong_prompt_has_no_answers(config):
    Path("game.py").write_text(
        GAME.replace("return None", f"return 'a' * 200 if row['prompt'] in {PROMPTS[1:4]} else None")
    )
    config |= {"chat_template": tiny.TEMPLATE, "env": {"use": "game.py:Game", "max_turns": 1}}
    bench("collect.n_prompts=2", "--max-rows=5", source=launching.write(config))
    assert [[len(group) for _, group in batch] for batch in answers()] == [[3, 0], [0, 0], [3]]


def test_the_manuals_example_runs(config, models):
    page = (Path(__file__).parents[3] / "docs/guides/rollout-benchmark.md").read_text()
    Path("config.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    bench(f"model.actor={models['actor']}")
    assert [row["min_response_tokens"] > 16 for row in table(FILES[0], "runs/speed")] == [True, True]


def test_a_task_needs_nothing_of_training_and_takes_a_row_limit_and_a_least_length(config, monkeypatch):
    Path("zoo/mine").mkdir(parents=True)
    monkeypatch.setattr(tasks, "_BUILT_IN", Path("zoo").absolute())
    config |= {"reward": [{"model": "./absent"}, {"function": "absent.py:f"}], "algorithm": "grpo", "exp_name": None}
    config["model"]["critic"], config["data"] = "./absent", {"train": "../../prompts.jsonl", "eval": "absent.jsonl"}
    launching.write(config, "zoo/mine/config.yaml")
    bench("--max-rows", "5", "collect.min_new_tokens=6", "collect.answers_per_question=1", source="mine")
    assert [row["rollout_lengths"] for row in table(FILES[1], "runs/rollout-1")] == [[[6]] * 4, [[6]]]


def test_skipped_rows_are_counted_and_leave_no_gap_or_empty_batch(config):
    write_prompts(["a" * 50, *PROMPTS[:4], "b" * 50])
    assert "skipped as overlong or unusable: 2" in bench("data.overlong=skip", "data.max_prompt_tokens=20")
    assert [[prompt for prompt, _ in batch] for batch in answers()] == [PROMPTS[:4]]


def test_the_figures_of_known_times():
    even = Measurement(0, 1, 0, seconds=2, lengths=[[5, 5]], ended=[2, 2], latency=[2, 2])
    ended = [1.0] * 17 + [2.0, 5.0, 8.0]
    tailed = Measurement(1, 2, 0, seconds=8, lengths=[[1] * 20], ended=ended, latency=ended, first_token=[1, 3])
    found = summarise([even, tailed])
    assert found["throughput_tokens_per_sec"] == 3
    assert found["time_lost_to_longest"] == pytest.approx(
        {"finished_answers_waiting": 0.64, "slowest_tenth_alone": 0.6}
    )
    assert found["time_to_first_token"] == pytest.approx({"mean": 2, "p50": 2, "p90": 2.8, "p99": 2.98, "max": 3})
    assert (found["latency"]["p50"], found["latency"]["max"]) == (1, 8)


def interrupt(monkeypatch, *arguments):
    """A benchmark that is stopped by Ctrl-C in its second batch."""

    def sample_batch(timer, draws, measured, stock=timing.BatchTimer.sample_batch):
        if measured.batch_index == 1:
            raise KeyboardInterrupt
        return stock(timer, draws, measured)

    with monkeypatch.context() as patch:
        patch.setattr(timing.BatchTimer, "sample_batch", sample_batch)
        bench(*arguments, code=130)


def test_a_stop_at_any_write_and_a_resume_give_each_batch_once(config, models, monkeypatch):
    sampler = LocalSampler(models["actor"], precision="fp32")
    monkeypatch.setattr(timing, "load_sampler", lambda cfg: sampler)
    states = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: states.append(contents()))
        bench("--max-rows=5")
    halfway = [
        after | {name: after[name][:-9]}
        for before, after in itertools.pairwise(states)
        for name in FILES
        if name in before and before[name] != after[name]
    ]
    assert len(halfway) == 2 * len(FILES)
    for number, state in enumerate([*states, *halfway]):
        Path(str(number)).mkdir()
        for name, content in state.items():
            Path(str(number), name).write_bytes(content)
        bench("--max-rows=5", f"exp_name={number}")
        assert answers(str(number)) == answers()


KILLER = """
import os, signal, sys
from ding_rlhf.cli import main

def fsync(descriptor):
    if os.path.exists("run/global_stats.csv") and open("run/global_stats.csv").read().count("\\n") == 3:
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_process_killed_between_two_files_is_resumed(config):
    Path("killer.py").write_text(KILLER)
    killed = launching.run([sys.executable, "killer.py", "bench", "rollout", "config.yaml"])
    assert (killed.returncode, len(table(FILES[0])), len(details())) == (-signal.SIGKILL, 2, 1)
    first = details()[0]
    bench("--resume")
    bench("exp_name=whole")
    assert (answers(), details()[0]) == (answers("whole"), first)


def test_a_finished_benchmark_is_measured_again_only_on_request(config, caplog):
    printed, before = bench(), contents()
    assert bench("max_iter=7", "learn.learning_rate=1").endswith(printed[printed.index("Time to first") :])
    assert (contents(), "finished earlier" in caplog.text) == (before, True)
    bench("--restart")
    assert (len(answers()), contents()[FILES[0]] != before[FILES[0]]) == (3, True)


def test_without_a_name_an_interrupted_benchmark_is_found_and_a_finished_one_is_left(config, monkeypatch):
    bench("exp_name=null", "collect.max_new_tokens=128", code=2)
    interrupt(monkeypatch, "exp_name=null")
    assert (len(answers("runs/rollout-1")), summary("runs/rollout-1")["finished"]) == (1, False)
    for changes, number in ((["seed=1"], 2), ([], 1), ([], 3)):
        assert f"runs/rollout-{number}" in bench("exp_name=null", *changes)


def test_a_resume_with_anything_changed_is_refused_by_name(config, monkeypatch):
    launching.write(config | {"model": {"actor": tiny.save(tiny.lm(), "actor")}})
    interrupt(monkeypatch)
    before = contents()
    for change, message in {
        "collect.n_prompts=5": "collect.n_prompts was 4, not 5",
        "--max-rows=8": "--max-rows was None, not 8",
        "system_prompt=hi": "system_prompt was None",
        "sampler={server: vllm, urls: 'http://127.0.0.1:9'}": "sampler.server was None",
    }.items():
        assert message in bench(change, code=2)
        assert message in bench(change, "--restart", code=2)
    with monkeypatch.context() as patch:
        patch.setattr("torch.get_num_threads", lambda: 77)
        assert "threads: 77" in bench(code=2)
    tiny.save(tiny.lm(seed=1), "actor")
    assert "the files of model.actor have changed" in bench(code=2)
    write_prompts([*PROMPTS[:-1], "another"])
    assert "the rows of data.train have changed" in bench(code=2)
    assert contents() == before


def test_a_damaged_folder_is_named_and_left_as_it_is(config, monkeypatch):
    interrupt(monkeypatch)
    whole = contents()
    for name, damaged, message in [
        (FILES[0], whole[FILES[0]][:-5], "lacks some"),
        (FILES[2], whole[FILES[2]] * 3, "has more than"),
        (FILES[3], b"[]\n", "rollout_batches.jsonl is damaged"),
        (FILES[3], whole[FILES[3]] * 2, "not in order"),
        ("rollout_summary.json", b"{", "rollout_summary.json is damaged"),
        ("rollout_summary.json", b'{"format_version": 2}', "later release"),
    ]:
        Path("run", name).write_bytes(damaged)
        assert message in bench(code=2)
        assert contents() == whole | {name: damaged}
        Path("run", name).write_bytes(whole[name])


@pytest.mark.parametrize(("name", "message"), [("versions.json", "a training run"), (FILES[0], "would overwrite")])
def test_a_folder_of_something_else_is_left_alone(name, message, config):
    Path("run").mkdir()
    Path("run", name).write_text("theirs")
    assert message in bench("--restart", code=2)
    assert (os.listdir("run"), contents()) == ([name], {name: b"theirs"})


def test_two_processes_cannot_share_a_folder_and_ranks_are_refused(config, monkeypatch):
    with lock_folder(Path("run")):
        assert "Another process" in bench(code=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "one process" in bench(code=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learn.learning_rat=1", "Did you mean 'learn.learning_rate'"),
        ("collect.min_new_tokens=7", "must not exceed"),
        ("collect.max_new_tokens=128", "collect.max_new_tokens: "),
        ("data.train=absent.jsonl", "data.train: "),
        ("model.actor=./absent", "model.actor: "),
        ("exp_name=prompts.jsonl", "is a file"),
    ],
)
def test_bad_input_is_named_and_leaves_the_folder_free(change, message, config):
    assert message in bench(change, code=2)
    bench("--max-rows=1")
