"""Runs a suite in rounds. Each round runs every benchmark once, so that a slow spell falls on all of them alike."""

from __future__ import annotations

import datetime
import functools
import itertools
import logging
import re
from pathlib import Path

from ding_rlhf.atomic_files import lock_folder
from ding_rlhf.bench import history, stamp
from ding_rlhf.bench.experiment import run_experiment
from ding_rlhf.bench.isolation import Fault, Interpreter
from ding_rlhf.bench.markdown import printable
from ding_rlhf.bench.micro import time_microbenchmark
from ding_rlhf.bench.results import Benchmark, Result, Run
from ding_rlhf.bench.suite_file import Case, Suite
from ding_rlhf.errors import InputError

log = logging.getLogger(__name__)


def run_suite(suite: Suite, out: Path) -> tuple[Result, Path]:
    """The result, and its file. That is written after every run, so a suite that is stopped keeps what it had."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out} (--out): {error.strerror}.") from error
    with lock_folder(out):
        result = _unfinished(suite)
        folder = _new_folder(out.absolute(), result.date)
        file, rounds = folder / "result.json", max(case.rounds for case in suite.cases)
        log.info("The results go to %s.", file)
        for number in range(rounds):
            with Interpreter(suite.threads) as interpreter:
                if not result.machine:
                    found, _ = interpreter.call(stamp.machine, 300, folder / "machine.log")
                    result.machine = {} if isinstance(found, Fault) else found
                for place, (case, benchmark) in enumerate(zip(suite.cases, result.benchmarks, strict=True), 1):
                    stem = folder / f"{place}-{re.sub(r'[^A-Za-z0-9=._]+', '-', case.name)[:80].rstrip('-')}"
                    while benchmark.status == "unfinished" and len(benchmark.runs) - benchmark.retries == number:
                        _settle(case, benchmark, _run(interpreter, case, stem, len(benchmark.runs)))
                        _log_run(benchmark, f"round {number + 1}/{case.rounds}")
                        result.write(file)
        result.write(out / "latest.json")
        history.append(out, result)
    return result, file


def _unfinished(suite: Suite) -> Result:
    commit, dirty = stamp.commit(suite.file)
    return Result(
        suite=suite.file.stem,
        mode="smoke" if suite.smoke else "full",
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        commit=commit,
        dirty=dirty,
        machine={},
        versions=stamp.versions(),
        benchmarks=[Benchmark(name=case.name, definition=case.definition) for case in suite.cases],
        skipped=suite.skipped,
    )


def _new_folder(out: Path, date: str) -> Path:
    names = (out / (date[:19].replace(":", "-") + "+" * more) for more in itertools.count())
    folder = next(name for name in names if not name.exists())
    folder.mkdir()
    return folder


def _run(interpreter: Interpreter, case: Case, stem: Path, earlier: int) -> Run:
    """Each run of an experiment has the next seed: with the same one, a retry on a CPU would repeat the failure."""
    folder, seed = stem / str(earlier + 1), None
    folder.mkdir(parents=True)
    if case.cell:
        seed = (case.seed + earlier) % 2**63
        job = functools.partial(run_experiment, case.cell, seed, folder)
    else:
        job = functools.partial(time_microbenchmark, case.name)
    output = folder / "output.log"
    found, seconds = interpreter.call(job, case.timeout, output)
    run = Run(outcome=found.kind, problem=found.message) if isinstance(found, Fault) else found
    place = output.relative_to(stem.parent).as_posix()
    return run.model_copy(update={"seed": seed, "seconds": round(seconds, 2), "log": place})


def _settle(case: Case, benchmark: Benchmark, run: Run) -> None:
    benchmark.runs.append(run)
    if run.outcome == "passed":
        benchmark.status = "passed" if len(benchmark.runs) - benchmark.retries == case.rounds else "unfinished"
    elif case.cell and benchmark.retries < case.cell.experiment.retries:
        benchmark.retries += 1
    else:
        benchmark.status = run.outcome


def _log_run(benchmark: Benchmark, place: str) -> None:
    run = benchmark.runs[-1]
    again = f" Retry {benchmark.retries} follows." if benchmark.status == "unfinished" else ""
    trouble = f" {run.problem}{again}" if run.problem else ""
    log.info("%s", printable(f"{place}: {benchmark.name} {run.outcome} in {run.seconds:.1f} s.{trouble}"))
