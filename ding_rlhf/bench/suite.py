"""Runs a suite in rounds. Each round runs every benchmark once, so that a slow period affects all of them alike."""

import datetime
import functools
import importlib.metadata
import logging
import os
import platform
import re
import subprocess
from pathlib import Path

import ding_rlhf
from ding_rlhf.atomic_files import explain_write_errors, lock_folder
from ding_rlhf.bench.isolation import call_isolated, new_interpreter
from ding_rlhf.bench.micro import time_microbenchmark
from ding_rlhf.bench.results import Benchmark, Result, Run, append_to_history
from ding_rlhf.bench.suite_file import Case, Suite
from ding_rlhf.processes.worker import Worker
from ding_rlhf.text import printable

log = logging.getLogger(__name__)


def run_suite(suite: Suite, out: Path) -> tuple[Result, Path]:
    """Run a suite, and return its result and that result's file, which is rewritten after every run."""
    with explain_write_errors(out, f"to {out} (--out)"):
        out.mkdir(parents=True, exist_ok=True)
    with lock_folder(out):
        result = _empty_result(suite)
        folder = out.absolute() / result.date[:19].replace(":", "-")
        while folder.exists():
            folder = folder.with_name(f"{folder.name}+")
        folder.mkdir()
        file = folder / "result.json"
        log.info("The results go to %s.", file)
        for number in range(max(case.rounds for case in suite.cases)):
            with new_interpreter(suite.threads) as interpreter:
                if not result.machine:
                    machine, _ = call_isolated(interpreter, _describe_machine, 300, folder / "machine.log")
                    result.machine = machine if isinstance(machine, dict) else {}
                for place, (case, benchmark) in enumerate(zip(suite.cases, result.benchmarks, strict=True), 1):
                    name = re.sub(r"[^A-Za-z0-9=._]+", "-", case.name)[:80].rstrip("-")
                    while benchmark.status == "unfinished" and len(benchmark.runs) - benchmark.retries == number:
                        run = _run_isolated(interpreter, case, folder / f"{place}-{name}", len(benchmark.runs))
                        _record(case, benchmark, run, number)
                        result.write(file)
        result.write(out / "latest.json")
        append_to_history(out, result)
    return result, file


def _run_isolated(interpreter: Worker, case: Case, parent: Path, earlier_runs: int) -> Run:
    """Run a case in a new process. Each run takes the next seed, or a retry on a CPU would repeat the failure."""
    folder = parent / str(earlier_runs + 1)
    folder.mkdir(parents=True)
    seed, output = (case.seed + earlier_runs) % 2**63, folder / "output.log"
    run, seconds = call_isolated(interpreter, functools.partial(_run_case, case, seed, folder), case.timeout, output)
    run.seed, run.seconds = seed if case.cell else None, round(seconds, 2)
    run.log = output.relative_to(parent.parent).as_posix()
    return run


def _run_case(case: Case, seed: int, folder: Path) -> Run:
    """Run a case, in its own process: the suite's process never imports torch."""
    if case.cell is None:
        return time_microbenchmark(case.name)
    from ding_rlhf.bench.experiment import run_experiment

    return run_experiment(case.cell, seed, folder)


def _record(case: Case, benchmark: Benchmark, run: Run, round_index: int) -> None:
    """Add a run to its benchmark, decide whether that has passed, failed or is retried, and log it."""
    benchmark.runs.append(run)
    trouble = f" {run.problem}" if run.problem else ""
    if run.outcome == "passed":
        benchmark.status = "passed" if round_index + 1 == case.rounds else "unfinished"
    elif case.cell and benchmark.retries < case.cell.experiment.retries:
        benchmark.retries += 1
        trouble += f" Retry {benchmark.retries} follows."
    else:
        benchmark.status = run.outcome
    place = f"round {round_index + 1}/{case.rounds}"
    log.info("%s", printable(f"{place}: {benchmark.name} {run.outcome} in {run.seconds:.1f} s.{trouble}"))


def _empty_result(suite: Suite) -> Result:
    """Return a result without runs. Its commit is of this package's checkout, or else of the suite file's."""
    package = Path(ding_rlhf.__file__).parent
    checkout = package if _git(package, "ls-files", "__init__.py") else suite.file.resolve().parent
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    return Result(
        suite=suite.file.stem,
        mode="smoke" if suite.smoke else "full",
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        commit=_git(checkout, "rev-parse", "HEAD"),
        dirty=bool(_git(checkout, "status", "--porcelain", "--untracked-files=no")),
        machine={},
        versions={"ding_rlhf": ding_rlhf.__version__, "python": platform.python_version(), **libraries},
        benchmarks=[Benchmark(name=case.name, definition=case.definition) for case in suite.cases],
        skipped=suite.skipped,
    )


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def _describe_machine() -> dict[str, str | int]:
    """Describe the hardware. The host name is left out, since two machines of one make are comparable."""
    import torch

    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "system": f"{platform.system()} {platform.machine()}",
    }
