"""A worker process: what it runs, how it fails, and what it leaves behind."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from ding_rlhf.processes.reaper import is_alive
from ding_rlhf.processes.worker import Worker, WorkerError


def assert_ends(*processes):
    deadline = time.monotonic() + 30
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_worker_keeps_its_process_until_a_call_fails_and_sets_up_each_new_one():
    worker = Worker(setup=lambda: os.environ.update(SET_UP=str(os.getpid())))
    first = worker.call(os.getpid)
    assert worker.call(os.getpid) == first != os.getpid()
    with pytest.raises(WorkerError, match=r"KeyError: 'absent' \(at .+, line \d+\)"):
        worker.call(lambda: {}["absent"])
    assert int(worker.call(lambda: os.environ["SET_UP"])) == worker.call(os.getpid) != first


def test_a_result_that_cannot_be_sent_back_is_an_error():
    with pytest.raises(WorkerError, match="cannot pickle"):
        Worker().call(lambda: threading.Lock())


def test_a_timeout_kills_all_that_the_call_started():
    worker = Worker()
    pids = worker.call(lambda: [subprocess.Popen(["sleep", "300"], start_new_session=new).pid for new in (False, True)])
    started = [psutil.Process(pid) for pid in [*pids, worker.call(os.getpid)]]
    with pytest.raises(TimeoutError):
        worker.call(lambda: sum(range(10**12)), timeout=0.1)
    assert_ends(*started)


def test_a_death_is_noticed_though_a_fork_holds_the_connection_open():
    def fork():
        if pid := os.fork():
            return pid
        time.sleep(300)

    worker = Worker()
    orphan = psutil.Process(worker.call(fork))
    with pytest.raises(WorkerError, match="was ended by SIGKILL"):
        worker.call(lambda: os.kill(os.getpid(), signal.SIGKILL), timeout=60)
    assert_ends(orphan)


def test_a_worker_ends_when_it_is_collected():
    worker = Worker()
    process = psutil.Process(worker.call(os.getpid))
    del worker
    assert_ends(process)


UNGUARDED = """
import sys
from ding_rlhf.processes.worker import Worker
from ding_rlhf.reward_model.calls import Call, Limit
from ding_rlhf.reward_model.calls import WorkerPool

print("top level", flush=True)
(reply,) = WorkerPool(lambda: "torch" in sys.modules, 1).map([Call({}, "row 1")], Limit("It", 60, stops_run=True))
sys.marker = "copied"

def in_the_script():
    return 7

assert Worker().call(in_the_script) == 7
print(reply.result, Worker(fork=True).call(lambda: sys.marker))
"""


def test_a_worker_neither_runs_the_script_again_nor_imports_torch(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("top level\nFalse copied\n", "")
