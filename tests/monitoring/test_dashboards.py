import contextlib
import gzip
import itertools
import json
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import wandb
from hypothesis import example, given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.summary.writer import event_file_writer

import runs
from ding_rlhf.bonus import DPO, PPOF, SFT, RewardTrainer
from ding_rlhf.framework import OnlineRLContext, Task
from ding_rlhf.middleware import metrics_logger, online_logger, wandb_online_logger
from ding_rlhf.monitoring.dashboards import as_code_block, read_wandb_file

KEY = "0123456789abcdef" * 2 + "01234567"
PATIENCE = 240  # for a loaded machine; no passing test waits that long


@pytest.fixture(autouse=True)
def no_host(tmp_path, monkeypatch):
    """wandb has no login, and every address that it knows is a loopback port which refuses connections."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, home = f"http://127.0.0.1:{closed.getsockname()[1]}", str(tmp_path / "home")
        settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
        settings |= {"X_DISABLE_MACHINE_INFO": "true", "BASE_URL": url, "X_STATS_COREWEAVE_METADATA_BASE_URL": url}
        settings |= dict.fromkeys(["DATA_DIR", "CACHE_DIR", "CONFIG_DIR"], home)
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", f"{home}/netrc")
        monkeypatch.chdir(tmp_path)
        # Event files are read in name order, and those of one second differ only in this counter.
        monkeypatch.setattr(event_file_writer._global_uid, "get", itertools.count(100).__next__)
        yield
        with contextlib.suppress(SystemExit, OSError):  # if a test has killed its service
            wandb.teardown()  # so that the next test's variables are read
    assert not [child for child in psutil.Process().children(recursive=True) if is_live_wandb(child)]


def is_live_wandb(process):
    return "wandb" in process.name() and process.status() != psutil.STATUS_ZOMBIE


def records(kind):
    files = sorted(Path("run/wandb").glob("*run-*-*/*.wandb"))
    return [getattr(record, kind) for file in files for record in read_wandb_file(file) if record.HasField(kind)]


def values(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def wandb_rows():
    return [values(history.item) for history in records("history")]


def board_rows():
    """From the raw events, less those that a later session purges. Any other step that was written twice shows."""
    events = []
    for file in sorted(Path("run/tensorboard").iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            if event.HasField("session_log"):
                events = [kept for kept in events if kept.step < event.step]
            elif event.HasField("summary"):
                events.append(event)
    return [{"iter": e.step} | {v.tag: v.simple_value for v in e.summary.value if not v.tensor.dtype} for e in events]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "has failed" in record.getMessage()]


def count(*steps, until=3, resume_after=None):
    """A loop without a model. Returns its last context."""
    with Task().start(OnlineRLContext(total_step=resume_after or 0)) as task:
        task.resuming = resume_after is not None
        for step in (lambda ctx: ctx.metrics.update(square=ctx.iteration**2), *steps):
            task.use(step)
        task.run(until - (resume_after or 0))
        return task.ctx


def squares(rows):
    assert all(row["square"] == row["iter"] ** 2 for row in rows)
    return [row["iter"] for row in rows]


def assert_hold_the_metrics(*boards):
    expected = runs.lines("run/metrics.jsonl")
    for rows in boards:
        assert len(rows) == len(expected)
        for row, wanted in zip(rows, expected, strict=True):
            wanted = {name: math.nan if value is None else value for name, value in wanted.items()}
            assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=1e-6, nan_ok=True)


def test_both_loggers_hold_a_runs_metrics_and_samples_and_change_no_number(config, tmp_path):
    def noisy(response, password):
        return runs.vowels(response) + random.random()

    config |= {"reward": [{"function": noisy, "args": {"password": "hunter2"}}]}
    PPOF(cfg=config | {"exp_name": "plain"}).train()
    log = {"tensorboard": True, "wandb": {"project": "mine", "tags": "a", "timeout": PATIENCE}, "samples": 3}
    assert PPOF(cfg=config | {"log": log}).train().wandb_url is None
    runs.assert_identical(runs.weights("run/model"), runs.weights("plain/model"))
    assert runs.untimed("run") == runs.untimed("plain")
    assert_hold_the_metrics(wandb_rows(), board_rows())

    (run,) = records("run")
    assert (run.project, run.display_name, run.tags) == ("mine", "run", ["a"])
    assert values(run.config.update)["learn"]["learning_rate"] == 1e-3
    assert str(tmp_path) not in str(run.config)
    assert not [file for file in Path("run/wandb").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    (file,) = Path("run/wandb").glob(f"*run-*-*/files/{wandb_rows()[-1]['samples/eval.path']}")
    table, first = json.loads(file.read_text()), json.loads(Path("run/eval/samples.json").read_text())[0]
    assert table["columns"] == ["iter", "prompt", "response", "reward", "finish_reason"]
    assert (len(table["data"]), table["data"][0][:4]) == (3, [3, first["input"], first["output"], first["score"]])

    board = EventAccumulator("run/tensorboard", {"tensors": 0}).Reload()
    assert [event.step for event in board.Scalars("reward/mean")] == [1, 2, 3]
    assert [event.step for event in board.Tensors("samples/eval")] == [0, 2, 3]
    assert first["input"] in board.Tensors("samples/eval")[-1].tensor_proto.string_val[0].decode()
    assert [event.step for event in board.Tensors("samples/train")] == [3]


@pytest.mark.parametrize("wandb", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stage", [SFT, RewardTrainer, DPO])
def test_the_supervised_stages_log_too(stage, wandb, models):
    rows = [{"prompt": f"q{number}:", "chosen": "good", "rejected": "bad"} for number in range(4)]
    log = {"tensorboard": True, "wandb": wandb and {"timeout": PATIENCE}}
    given = {"model": {"base": models["actor"]}, "data": {"train": rows, "eval": rows}, "learn": {"batch_size": 2}}
    stage({"exp_name": "run", "precision": "fp32", "log": log, **given}).train()
    assert_hold_the_metrics(board_rows(), *([wandb_rows()] if wandb else []))


def both():
    return wandb_online_logger("run", timeout=PATIENCE), online_logger("run")


@pytest.mark.slow
def test_a_resumed_run_keeps_its_id_and_has_each_iteration_once(config):
    def fail(ctx):
        if ctx.iteration == 4:
            raise RuntimeError("power cut")

    config |= {"max_iter": 5, "checkpoint": {"freq": 2}, "log": {"tensorboard": True, "wandb": {"timeout": PATIENCE}}}
    with pytest.raises(RuntimeError, match="power cut"):
        PPOF(cfg=config | {"middleware": [{"use": fail}]}).train()
    assert [row["iter"] for row in wandb_rows()] == [0, 1, 2, 3]
    PPOF(cfg=config, resume=True).train()
    assert [row["iter"] for row in wandb_rows()] == [0, 1, 2, 3, 4, 5]
    assert_hold_the_metrics(board_rows())
    assert len({run.run_id for run in records("run")}) == 1
    assert [ending.exit_code for ending in records("exit")] == [1, 0]


def test_a_resume_fills_in_what_a_kill_tore_off():
    logger = metrics_logger("run")
    count(logger, *both(), until=400)
    for file in (*Path("run/wandb").glob("offline-*/*.wandb"), *Path("run/tensorboard").iterdir()):
        os.truncate(file, file.stat().st_size * 2 // 3)
    assert 100 < len(wandb_rows()) < 300
    count(*both(), until=402, resume_after=399)
    assert squares(wandb_rows()) == squares(board_rows()) == list(range(1, 403))


@pytest.mark.parametrize("checkpoint", [0, 2, 4])
def test_tensorboard_drops_what_came_after_the_checkpoint(checkpoint):
    count(online_logger("run"), until=4)
    foreign = Path("run/tensorboard/events.out.tfevents.0.theirs")
    foreign.write_bytes(b"")
    count(online_logger("run"), until=5, resume_after=checkpoint)
    assert squares(board_rows()) == [1, 2, 3, 4, 5]
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("square")] == [1, 2, 3, 4, 5]


def test_a_running_tensorboard_follows_a_resume():
    count(online_logger("run"), until=4)
    board = EventAccumulator("run/tensorboard").Reload()
    count(online_logger("run"), until=3, resume_after=2)
    assert [event.step for event in board.Reload().Scalars("square")] == [1, 2, 3]


def test_odd_metrics_do_not_end_the_logging(caplog):
    import torch

    odd = {"tensor": torch.tensor(2.0), "nan": math.inf, "note": "text", "list": [1], "\ud800": 1, 7: 1}
    count(lambda ctx: ctx.metrics.update(odd), online_logger("run"), until=1)
    expected = {"iter": 1, "env_step": 0, "train_iter": 0, "square": 1, "tensor": 2, "\\ud800": 1, "7": 1}
    assert board_rows() == [pytest.approx(expected | {"nan": math.nan}, nan_ok=True)]
    assert not warnings(caplog)


def test_only_the_first_rank_logs(monkeypatch):
    monkeypatch.setattr("ding_rlhf.distributed.ranks.rank", lambda: 1)
    count(*both())
    assert not Path("run").exists()


PIECES = [
    "```",
    "~~~",
    "\n",
    "\n\n",
    "\r",
    "<b>",
    "</pre>",
    "<script>",
    "![a](http://a/b)",
    "[a]: b",
    "# ",
    "*a*",
    "&lt;",
]


@given(st.lists(st.sampled_from([*PIECES, "\t", " ", "|-|", "<!--", "a"])).map("".join))
@example("a\n```\n# b\n```\n<img src=a>")
def test_tensorboard_shows_samples_as_text(text):
    tags, shown, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), shown.append
    parser.feed(markdown_to_safe_html(as_code_block([{"response": text}])))
    assert tags == {"pre", "code"}
    assert "".join(shown).split() == f"[response] {text}".split()


def test_loggers_that_cannot_start_say_so_once_and_training_goes_on(caplog):
    Path("run").mkdir()
    for name in ("wandb", "tensorboard"):
        Path("run", name).write_text("a file is in the way")
    assert count(*both()).total_step == 3
    assert sorted(message.split()[0] for message in warnings(caplog)) == ["online_logger", "wandb_online_logger"]
    assert all("FileExistsError" in message for message in warnings(caplog))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # from TensorBoard's writer
def test_tensorboard_on_a_disk_that_fills_up(caplog):
    def fill(ctx):
        if ctx.iteration == 2:
            (file,) = Path("run/tensorboard").iterdir()
            file.rename("written")
            file.symlink_to("/dev/full")

    assert count(fill, online_logger("run"), until=4).total_step == 4
    (said,) = warnings(caplog)
    assert "No space left" in said
    Path("written").replace(*Path("run/tensorboard").iterdir())
    assert squares(board_rows()) == [1]
    assert not [file for file in psutil.Process().open_files() if "tfevents" in file.path]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["client raises", "service dies", "disk fills"])
def test_wandb_failing_in_mid_run_is_said_once(fault, caplog, monkeypatch):
    def strike(ctx):
        if ctx.iteration != 2:
            return
        (service,) = filter(is_live_wandb, psutil.Process().children())  # one killed earlier may still be a zombie
        if fault == "client raises":
            monkeypatch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
        elif fault == "disk fills":
            service.rlimit(psutil.RLIMIT_FSIZE, (1, 1))
        else:
            service.kill()

    assert count(strike, wandb_online_logger("run", timeout=PATIENCE), until=5).total_step == 5
    assert len(warnings(caplog)) == 1


def test_a_wandb_that_hangs_holds_up_neither_the_iterations_nor_the_end(caplog, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(wandb, "init", lambda **_: released.wait())
    try:
        assert count(wandb_online_logger("run", timeout=0.2), until=2000).total_step == 2000
        (said,) = warnings(caplog)
    finally:
        released.set()
    assert "did not finish in 0.2 s" in said


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "warning"), [("offline", "did not finish in 12 s"), ("online", "Timed out")])
def test_a_wandb_that_hangs_does_not_keep_the_process_alive(mode, warning, monkeypatch):
    """Offline, its service is frozen. Online, nothing answers at its address."""
    program = """if True:
        import os, psutil
        from ding_rlhf.framework import OnlineRLContext, task
        from ding_rlhf.middleware import wandb_online_logger
        def freeze(ctx):
            for child in psutil.Process().children() if os.environ["WANDB_MODE"] == "offline" else ():
                child.suspend()
        import wandb; wandb.setup()
        task.start(OnlineRLContext()).use(freeze).use(wandb_online_logger("run", timeout=12)).run(2)
    """
    for name, value in {"API_KEY": KEY, "MODE": mode, "INIT_TIMEOUT": "1" if mode == "online" else "90"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert warning in done.stderr


def test_a_users_own_wandb_run_is_left_alone():
    with wandb.init(dir="theirs") as theirs:
        count(wandb_online_logger("run", timeout=PATIENCE))
        assert wandb.run is theirs
        theirs.log({"still": 1})
    assert squares(wandb_rows()) == [1, 2, 3]


@pytest.mark.slow
def test_a_killed_trainers_run_can_be_resumed():
    program = """if True:
        import os, signal
        from ding_rlhf.framework import OnlineRLContext, task
        from ding_rlhf.middleware import metrics_logger, wandb_online_logger
        def step(ctx):
            ctx.metrics["square"] = ctx.iteration**2
            if ctx.iteration == 4:
                os.kill(os.getpid(), signal.SIGKILL)
        logger = wandb_online_logger("run", timeout=240)
        task.start(OnlineRLContext()).use(step).use(metrics_logger("run")).use(logger).run(9)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    count(wandb_online_logger("run", timeout=PATIENCE), until=4, resume_after=2)
    assert squares(wandb_rows()) == [1, 2, 3, 4]
    assert [ending.exit_code for ending in records("exit")] == [0]  # the first part has no end, so it shows as crashed


@pytest.mark.slow
@pytest.mark.parametrize(("has_key", "cause"), [(False, "API key"), (True, "check the network")])
def test_without_a_login_or_a_network_training_goes_on(has_key, cause, caplog, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "12")  # so that wandb gives up soon after we do
    if has_key:
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    ctx = count(wandb_online_logger("run", mode="online", timeout=8 if has_key else PATIENCE))
    (said,) = warnings(caplog)
    assert cause in said
    assert (ctx.total_step, ctx.wandb_url) == (3, None)


@contextlib.contextmanager
def wandb_server(history_status=200):
    """A stand-in for the service, with just enough to open and resume a run. Gives its URL and its history."""
    history = []

    def answer(query, variables):
        project = {"id": "p", "name": "ding_rlhf", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            run = {"id": "r", "name": variables.get("name"), "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": run | {"historyLineCount": len(history)}, "inserted": not history}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in query:
            run = {"id": "r", "name": variables["name"], "historyLineCount": len(history), "eventsLineCount": 0}
            run |= {"logLineCount": 0, "summaryMetrics": "{}", "config": "{}", "wandbConfig": '{"t": 1}'}
            run |= {"historyTail": json.dumps([json.dumps(row) for row in history[-1:]]), "eventsTail": "[]"}
            return {"model": project | {"bucket": run}}
        return {"viewer": {"id": "v", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
            if sent := body.get("files", {}).get("wandb-history.jsonl"):
                history[sent["offset"] :] = map(json.loads, sent["content"])
            reply = json.dumps({"data": answer(body["query"], body.get("variables"))} if "query" in body else {})
            self.send_response(history_status if sent else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", history
        server.shutdown()


@pytest.mark.slow
def test_online_a_run_has_a_url_and_a_resume_sends_what_the_service_lacks(config, caplog, monkeypatch):
    config |= {"log": {"wandb": {"mode": "online", "timeout": PATIENCE}, "samples": 0}}
    with wandb_server() as (url, history):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        first = PPOF(cfg=config).train().wandb_url
        assert re.fullmatch(rf"{url}/team/ding_rlhf/runs/\w+", first)
        del history[2:]
        assert PPOF(cfg=config | {"max_iter": 4}, resume=True).train().wandb_url == first
    assert_hold_the_metrics(history)
    assert not warnings(caplog)
    assert KEY not in caplog.text


@pytest.mark.slow
def test_a_service_that_refuses_the_metrics_is_said_once(capfd, monkeypatch):
    with wandb_server(history_status=404) as (url, _):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        assert count(wandb_online_logger("run", mode="online", timeout=PATIENCE)).total_step == 3
    (said,) = [line for line in capfd.readouterr().err.splitlines() if re.match("wandb: (WARNING|ERROR)", line)]
    assert "upload" in said


@pytest.mark.slow
def test_what_wandb_prints_holds_no_password_or_key(capfd, monkeypatch):
    with wandb_server(history_status=404) as (url, _):
        monkeypatch.setenv("WANDB_BASE_URL", url.replace("//", "//me:swordfish42@"))
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        ctx = count(wandb_online_logger("run", mode="online", timeout=PATIENCE))
    printed = capfd.readouterr().err
    assert "View run at" in printed
    assert "swordfish42" not in printed
    assert ctx.wandb_url.startswith(url)


def test_wandb_does_not_quote_the_key_in_a_faulty_netrc(capfd, monkeypatch):
    Path("netrc").write_text(f"machine 127.0.0.1\nlogin user\n{KEY}\n")
    monkeypatch.setenv("NETRC", "netrc")
    monkeypatch.delenv("WANDB_MODE")
    count(wandb_online_logger("run", timeout=PATIENCE))
    printed = capfd.readouterr().err
    assert "Failed to read netrc" in printed
    assert KEY not in printed


@pytest.mark.slow
def test_the_parts_of_a_resumed_offline_run_upload_as_one(monkeypatch):
    count(wandb_online_logger("run", timeout=PATIENCE), until=4)
    time.sleep(1)  # `wandb sync` orders the parts by the second in which they began
    count(wandb_online_logger("run", timeout=PATIENCE), until=6, resume_after=2)
    with wandb_server() as (url, history):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_MODE", "online")
        command = [sys.executable, "-m", "wandb", "sync", *Path("run/wandb").glob("*run-*")]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    assert squares(history) == [1, 2, 3, 4, 5, 6]
