"""Install the last commit as a user would, from a wheel and from a git URL, and run it outside the checkout.

python scripts/check_install.py [--full] [--torch 'torch==2.13.0+cpu']

Each way gets a new environment with no extras. All of it lies in a temporary folder, which is deleted afterwards.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHORT = ["max_iter=2", "collect.n_prompts=4", "eval.max_rows=4"]
CPU_TORCH = "torch --index-url https://download.pytorch.org/whl/cpu"
# PYTHONPATH could show the new environment the checkout, and so hide what the wheel lacks.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def check(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {fault}")


def run(folder: Path, *command: str | Path, status: int = 0) -> str:
    began, words = time.monotonic(), list(map(str, command))
    done = subprocess.run(words, cwd=folder, env=ENVIRONMENT, text=True, capture_output=True)
    output = done.stdout + done.stderr
    check(done.returncode == status, f"{shlex.join(words)} ended with {done.returncode}:\n{output[-4000:]}")
    print(f"{time.monotonic() - began:5.0f} s  {shlex.join([Path(words[0]).name, *words[1:]])}", flush=True)
    return output


def new_environment(folder: Path) -> Path:
    """Returns its folder of programs."""
    run(folder.parent, sys.executable, "-m", "venv", folder)
    return folder / ("Scripts" if os.name == "nt" else "bin")


def contents(wheel: Path) -> dict[str, int]:
    with zipfile.ZipFile(wheel) as archive:
        return {entry.filename: entry.CRC for entry in archive.infolist() if ".dist-info/" not in entry.filename}


def build_wheel(scratch: Path) -> Path:
    run(scratch, "git", "clone", "--quiet", ROOT, "clone")
    python = new_environment(scratch / "builder") / "python"
    run(scratch, python, "-m", "pip", "install", "build")
    run(scratch, python, "-m", "build", "--outdir", "from_sdist", "clone")
    run(scratch, python, "-m", "build", "--outdir", "direct", "--wheel", "clone")
    from_sdist, direct = (next((scratch / name).glob("*.whl")) for name in ("from_sdist", "direct"))
    differences = {name for name, _ in contents(from_sdist).items() ^ contents(direct).items()}
    check(not differences, f"the wheel from the sdist differs in {sorted(differences)}")
    check("dizoo/__init__.py" not in contents(direct), "the wheel would overwrite DI-engine's dizoo/__init__.py")
    return from_sdist


def use(programs: Path, folder: Path, overrides: list[str]) -> None:
    command, trained = programs / "ding-rlhf", folder / "runs" / "sentiment-1"
    check("train" in run(folder, command, "--help"), "--help does not list train")
    check("sentiment" in run(folder, command, "tasks"), "tasks does not list sentiment")
    run(folder, command, "train", "sentiment", *overrides)
    last = json.loads((trained / "metrics.jsonl").read_text().splitlines()[-1])
    print(f"         iteration {last['iter']}: eval/reward/mean {last['eval/reward/mean']:.3f}")
    check((trained / "model" / "README.md").exists(), "the trained model has no card")
    run(folder, command, "report", trained)
    check((trained / "report.html").stat().st_size, "the report is empty")

    (own := folder / "own").mkdir()
    run(own, command, "init", "sentiment")
    run(own, command, "train", next(own.rglob("config.yaml")), "--dry-run")
    for extra, override in (("wandb", "log.wandb=true"), ("peft", "model.lora=true")):
        refusal = run(folder, command, "train", "sentiment", override, *SHORT, status=2)
        check("pip install" in refusal and extra in refusal, f"a missing {extra} is not explained:\n{refusal}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="train the whole task, and not just two iterations")
    parser.add_argument("--torch", default=CPU_TORCH, help="pip's arguments for torch (default: %(default)s)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for source in (str(build_wheel(scratch)), f"ding_rlhf @ git+{(scratch / 'clone').as_uri()}"):
            with tempfile.TemporaryDirectory(dir=scratch) as place:
                folder = Path(place)
                programs = new_environment(folder / "environment")
                for packages in (shlex.split(args.torch), [source]):
                    run(folder, programs / "python", "-m", "pip", "install", "--no-compile", *packages)
                use(programs, folder, [] if args.full else SHORT)
    print("Both installs work.")


if __name__ == "__main__":
    main()
