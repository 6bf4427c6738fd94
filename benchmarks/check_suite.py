"""Does the suite catch planted faults, and pass code that has none?

    python benchmarks/check_suite.py FOLDER same slow same slow same sign

Each word runs the project's suite once, on a copy of the package in FOLDER:

    same   as it is
    slow   with GAE, packing, the sampler and the learner each taking 20% longer
    sign   with the sign of every advantage turned

It then counts what `bench compare` says of every pair of results in FOLDER, earlier calls' too, and exits with 1 if any
verdict is wrong. A run takes about two minutes.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ding_rlhf.bench.compare import Change, Comparison
from ding_rlhf.bench.results import LEARNER, SAMPLER, read_history

ROOT = Path(__file__).resolve().parents[1]
_SLOWER = """
import contextlib, time

@contextlib.contextmanager
def _slower():
    began = time.thread_time()
    yield
    until = began + 1.2 * (time.thread_time() - began)
    while time.thread_time() < until:
        pass
"""
_SLOWER_PHASE = """
_phase_as_it_was = phase

@contextlib.contextmanager
def phase(name):
    with _phase_as_it_was(name) as work, _slower():
        yield work
"""
_NEGATED = """
def {name}(*args, right={name}, **kwargs):
    first, *rest = right(*args, **kwargs)
    return -first, *rest
"""
# Code to append to files of the package.
PLANTS = {
    "same": {},
    "slow": {
        "rl_utils/advantages.py": _SLOWER + "gae = _slower()(gae)",
        "model/kernels/packing.py": _SLOWER + "pack = _slower()(pack)",
        "model/micro_batches.py": _SLOWER + "plan_micro_batches = _slower()(plan_micro_batches)",
        "model/work.py": _SLOWER + _SLOWER_PHASE,
    },
    "sign": {"rl_utils/advantages.py": _NEGATED.format(name="gae") + _NEGATED.format(name="_centred")},
}
_TIMED = ["microbenchmarks", "speed"]
_RUN = {"same": _TIMED, "slow": _TIMED, "sign": ["learn"]}


def plant(kind: str, folder: Path) -> None:
    shutil.copytree(ROOT / "ding_rlhf", folder / "ding_rlhf")
    for name, addition in PLANTS[kind].items():
        file = folder / "ding_rlhf" / name
        file.write_text(file.read_text(encoding="utf-8") + addition, encoding="utf-8")


def run(folder: Path, names: list[str]) -> int:
    """The project's suite on the package in `folder`. Gives the exit code."""
    command = [sys.executable, "-m", "ding_rlhf", "bench", "suite", str(ROOT / "configs/bench/suite.yaml")]
    command += ["--out=results", *(f"--only={name}" for name in names)]
    return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}).returncode


def is_slowed(change: Change) -> bool:
    return change.benchmark in ("gae", "packing", "sampling") or change.figure in (SAMPLER, LEARNER)


def count(folder: Path, raw: bool) -> bool:
    """Prints the tallies. True if every verdict is right."""
    outs = [folder / kind / "results" for kind in PLANTS]
    same, slow, sign = (read_history(out) if (out / "latest.json").exists() else [] for out in outs)
    # A false alarm in either direction is a regression in one order of the pair.
    alike = [Comparison(*pair, raw) for results in (same, slow) for pair in itertools.combinations(results, 2)]
    alarms = [each for each in alike if each.new_failures or any(change.is_marked for change in each.changes)]
    planted = [Comparison(base, head, raw) for base in same for head in slow]
    flagged = [each for each in planted if each.regressions]
    changes = [change for each in planted for change in each.changes]
    slowed, others = [c for c in changes if is_slowed(c)], [c for c in changes if not is_slowed(c)]
    turned = [benchmark.status for result in sign for benchmark in result.benchmarks]
    print(f"\n{'Raw' if raw else 'Calibrated'}, from {len(same)} same, {len(slow)} slow and {len(sign)} sign runs:")
    for label, part, whole in (
        ("Pairs of equal code with any mark", len(alarms), len(alike)),
        ("Pairs with the slowdown that are flagged", len(flagged), len(planted)),
        ("  slowed figures marked as slower", sum(change.is_regression for change in slowed), len(slowed)),
        ("  other figures marked", sum(change.is_marked for change in others), len(others)),
        ("Algorithms that miss their reward with the sign error", turned.count("failed"), len(turned)),
    ):
        print(f"{label:<55}{part:4} of {whole}")
    return not alarms and len(flagged) == len(planted) and set(turned) <= {"failed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", metavar="same|slow|sign")
    args = parser.parse_args()
    if unknown := set(args.runs) - set(PLANTS):
        parser.error(f"there is no kind of run '{unknown.pop()}'")
    folder = args.folder.resolve()
    for kind in PLANTS:  # all at once, so that they are copies of the same code
        if not (folder / kind).exists():
            plant(kind, folder / kind)
    for kind in args.runs:
        if (code := run(folder / kind, _RUN[kind])) != (kind == "sign"):
            sys.exit(f"The '{kind}' run exited with {code}.")
    count(folder, raw=True)
    sys.exit(0 if count(folder, raw=False) else 1)


if __name__ == "__main__":
    main()
