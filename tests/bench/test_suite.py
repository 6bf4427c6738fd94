"""`bench suite`: each experiment in a process of its own, and the project's own suite."""

import json
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from click.testing import CliRunner

import launching
import runs
from ding_rlhf.bench import calibration
from ding_rlhf.bench.micro import MICROBENCHMARKS
from ding_rlhf.bench.results import read_result
from ding_rlhf.cli import main

ROOT = Path(__file__).parents[2]
STEPS = """
import os, pathlib, signal, subprocess, sys, time

def raises(ctx):
    raise RuntimeError("broken")

def dies(ctx):
    os.kill(os.getpid(), signal.SIGKILL)

def kills_its_parent(ctx):
    os.kill(os.getppid(), signal.SIGKILL)
    os._exit(1)

def fails_once(ctx, cfg):
    ctx.metrics["luck"] = cfg.seed

def hangs(ctx):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path("pids.partial").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
    os.rename("pids.partial", "pids")
    time.sleep(600)
"""


def experiment(name, step=None, **changes):
    settings = {"middleware": [{"use": f"steps.py:{step}"}]} if step else {}
    base = {"config": str(ROOT / "configs/bench/tiny.yaml"), "random_model": "tiny", "budget": {"iterations": 2}}
    return {"name": name, "settings": settings, **base, **changes}


@pytest.fixture
def write_suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("steps.py").write_text(STEPS)
    return lambda *experiments, **rest: Path("s.yaml").write_text(yaml.safe_dump({"experiments": experiments, **rest}))


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *arguments], catch_exceptions=False)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_crash_a_hang_or_a_missed_criterion_loses_no_other_experiment(write_suite):
    write_suite(
        experiment("raises", "raises", retries=1),
        experiment("dies", "dies"),
        experiment("hangs", "hangs", timeout=0.5),
        experiment("missing", at_least={"eval/reward/mean": 0}),
        experiment("lucky", "fails_once", at_least={"luck": 1}, retries=3),
        experiment("timed", budget={"seconds": 1e-3}, settings={"eval.freq": 100}, at_least={"eval/reward/mean": 0}),
        microbenchmarks=["gae"],
        rounds=1,
        threads=1,
    )
    done, result = bench("suite", "s.yaml"), read_result(Path("runs/bench/s"))
    found = {each.name: each for each in result.benchmarks}
    assert {name: each.verdict for name, each in found.items()} == {
        "gae": "passed",
        "raises": "crashed after 1 retry",
        "dies": "crashed",
        "hangs": "timed out",
        "missing": "failed",
        "lucky": "passed after 1 retry",
        "timed": "passed",
    }
    assert done.exit_code == 1
    for said in ("RuntimeError: broken", "SIGKILL", "was never logged", "luck is 0, below 1", "passed after 1 retry"):
        assert said in done.stdout
    assert (found["timed"].runs[0].iterations, [run.seed for run in found["lucky"].runs]) == (1, [0, 1])
    (file,) = Path("runs/bench/s").glob("*/result.json")
    assert "in raises" in (file.parent / found["raises"].runs[0].log).read_text()
    logged = runs.lines((file.parent / found["lucky"].runs[1].log).with_name("metrics.jsonl"))[-1]
    assert json.loads(file.read_text())["benchmarks"][5]["figures"] == {
        "sampler_tokens_per_second": logged["tokens/per_second/sampling"],
        "learner_tokens_per_second": logged["tokens/per_second/learning"],
        "reward": logged["reward/mean"],
    }
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert (result.commit, result.machine["threads"]) == (head or None, 1)
    assert runs.lines("runs/bench/s/history.jsonl") == [json.loads(file.read_text())]


@pytest.mark.parametrize("name", MICROBENCHMARKS)
def test_a_microbenchmark_can_be_called_again_and_again(name):
    call = MICROBENCHMARKS[name]()
    assert type(call()) is type(call())


def test_calibration_takes_out_a_slower_processor_and_time_spent_waiting_for_one(monkeypatch):
    clock = {"now": 0.0, "queued": 0.0, "slowness": 1}

    def work(seconds):
        clock["now"] += seconds * clock["slowness"]

    monkeypatch.setattr(calibration, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(calibration, "_seconds_queued", lambda: clock["queued"])
    monkeypatch.setattr(calibration.Calibration, "_workload", lambda self: work(0.001))
    for clock["slowness"], queued in ((1, 0), (3, 0), (2, 0.5)):
        meter, began = calibration.Calibration(), clock["now"]
        work(0.1)
        clock["now"], clock["queued"] = clock["now"] + queued, clock["queued"] + queued
        rate = 1 / (clock["now"] - began)
        assert calibration.typical_speed([(rate, meter.lap())]).calibrated == pytest.approx(0.01)


@pytest.mark.slow
def test_rounds_take_turns_in_new_processes_and_outlive_the_death_of_one(write_suite):
    Path("own.py").write_text(
        "import os\n"
        "def note(ctx, cfg):\n"
        "    print(cfg.algorithm, os.getppid(), file=open('order', 'a'))\n"
        "main_config = dict(data={'train': [{'prompt': 'w5'}]}, reward={'function': lambda response: 1}, "
        "middleware={'use': note}, collect={'n_prompts': 1, 'max_new_tokens': 2}, eval={'freq': 0})\n"
    )
    both = experiment("own", config="own.py", matrix={"algorithm": ["ppo", "grpo"]}, budget={"iterations": 1}, rounds=2)
    write_suite(experiment("killer", "kills_its_parent"), both)
    assert bench("suite", "s.yaml", "--out=out").exit_code == 1
    assert [each.status for each in read_result(Path("out")).benchmarks] == ["crashed", "passed", "passed"]
    algorithms, parents = zip(*map(str.split, Path("order").read_text().splitlines()), strict=True)
    assert algorithms == ("ppo", "grpo", "ppo", "grpo")
    assert parents[0] == parents[1] != parents[2] == parents[3]


@pytest.mark.slow
def test_a_suite_that_is_killed_keeps_what_it_had_and_leaves_no_process(write_suite):
    write_suite(experiment("first"), experiment("hangs", "hangs"))
    with launching.start([*launching.COMMAND, "bench", "suite", "s.yaml", "--out=out"], stdout=None) as suite:
        try:
            wait_until(lambda: Path("pids").exists() or suite.poll() is not None)
            assert bench("suite", "s.yaml", "--out=out").exit_code == 2  # the folder is in use
        finally:
            suite.send_signal(signal.SIGKILL)
    wait_until(lambda: all(has_ended(int(pid)) for pid in Path("pids").read_text().split()))
    (file,) = Path("out").glob("*/result.json")
    assert [each.status for each in read_result(file).benchmarks] == ["passed", "unfinished"]
    assert not Path("out/history.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "code", "verdict"), [("same", 0, "passed"), ("sign", 1, "failed after 1 retry")])
def test_the_projects_suite_fails_on_a_sign_error_in_the_advantage(kind, code, verdict, tmp_path):
    script = runpy.run_path(str(ROOT / "benchmarks/check_suite.py"))
    script["plant"](kind, tmp_path)
    assert script["run"](tmp_path, ["learn[algorithm=ppo]", "learn[algorithm=grpo]"]) == code
    assert [each.verdict for each in read_result(tmp_path / "results").benchmarks] == [verdict] * 2


@pytest.mark.slow
def test_the_projects_suite_passes_in_smoke_mode_through_the_installed_command(tmp_path):
    command = [Path(sys.executable).with_name("ding-rlhf"), "bench", "suite", "configs/bench/suite.yaml", "--smoke"]
    subprocess.run([*command, "--out", tmp_path], cwd=ROOT, check=True)
