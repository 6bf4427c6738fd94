"""Check and time the GPU path, with no download, in under eight minutes. Writes a JSON result.

    python scripts/check_gpu.py result.json
    python scripts/check_gpu.py result.json --tiny     # a tiny model, which a CPU can run

It checks the fast path against the stock model. Then it runs the benchmark's three jobs on random weights in the
shapes of Qwen2.5-0.5B and Llama-3.2-3B, each beside TRL if that is installed and has the algorithm. What does not fit
the time or the memory is reported as such. It exits with 1 if a check fails, or a job of ding_rlhf's does.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from device_checks import Checks

from ding_rlhf.bench import random_models
from ding_rlhf.distributed.hardware import compute_dtype, default_device

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from workloads import JOBS, Job, measure, ratios, set_up

TIME_LIMIT = 450  # seconds, after the imports
LARGE = "Llama-3.2-3B"
LARGE_NEEDS = 75 * 2**30


def outcome(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """One failure must not cost the other results: the machine may be rented by the minute."""
    try:
        return work()
    except subprocess.TimeoutExpired:
        return {"skipped": "out of time"}
    except Exception as error:
        return {"passed": False, "error": repr(error)}
    finally:
        gc.collect()
        with contextlib.suppress(RuntimeError):  # after an assert on the device, every call fails
            torch.cuda.empty_cache()


def run_checks(shape: str) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, outcome(check)) for name, check in Checks(shape).all().items())


def why_not_trl(job: Job) -> str | None:
    if (spec := importlib.util.find_spec("trl")) is None:
        return "TRL is not installed"
    if job.algorithm == "ppo" and not Path(spec.origin).with_name("experimental").joinpath("ppo").exists():
        return "this TRL has no PPO"
    return "TRL has no shared critic, and a separate one does not fit" if job.shared_critic else None


def run_job(job: Job, shape: str, folder: Path, deadline: float) -> dict[str, Any]:
    rng, vocab = random.Random(0), random_models.SHAPES[shape]["vocab_size"]
    lengths = rng.choices(job.prompt_tokens, k=256)
    prompts = [" ".join(f"w{rng.randrange(3, vocab)}" for _ in range(length)) for length in lengths]

    def side(name: str, micro_batch: int = job.trl_micro_batch) -> dict[str, Any]:
        set_up(folder, dataclasses.replace(job, trl_micro_batch=micro_batch), prompts)
        return outcome(lambda: measure(folder, name, timeout=deadline - time.monotonic()))

    ours, theirs = side("ding_rlhf"), {"skipped": why_not_trl(job)}
    if "skipped" in ours and shape != LARGE:
        ours["passed"] = False  # there was ample time, so it hung
    if not theirs["skipped"]:
        # TRL's best is the whole batch at once, if that fits.
        for rows in sorted({job.n_prompts * job.answers_per_prompt, job.trl_micro_batch}, reverse=True):
            if "error" not in (theirs := side("trl", rows) | {"micro_batch": rows}):
                break
    return {"ding_rlhf": ours, "trl": theirs} | (ratios(ours, theirs) if "seconds" in ours.keys() & theirs else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("--tiny", action="store_true")
    args, deadline, device = parser.parse_args(), time.monotonic() + TIME_LIMIT, default_device()
    if device.type != "cuda" and not args.tiny:
        parser.error("there is no GPU; --tiny runs on a CPU")
    shapes = ["tiny"] if args.tiny else ["Qwen2.5-0.5B", LARGE]
    precision = "bf16" if compute_dtype("auto", device) == torch.bfloat16 else "fp32"
    result: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "precision": precision,
        "checks": {},
        "jobs": {},
    }
    write = functools.partial(args.result.write_text, encoding="utf-8")
    for name, verdict in run_checks(shapes[0]):
        result["checks"][name] = verdict
        write(json.dumps(result, indent=2))
    for shape in shapes:
        if shape == LARGE and torch.cuda.mem_get_info()[1] < LARGE_NEEDS:
            result["jobs"][shape] = {"skipped": "it needs an 80 GB GPU"}
        elif shape == LARGE and time.monotonic() > deadline - 90:
            result["jobs"][shape] = {"skipped": "out of time"}
        else:
            with tempfile.TemporaryDirectory() as folder:
                actor = random_models.save(shape, device, Path(folder, "actor"))
                scorer = random_models.save(shape, device, Path(folder, "scorer"), is_classifier=True)
                gc.collect()
                torch.cuda.empty_cache()
                ours = {"model": actor, "scorer": scorer, "unused_id": random_models.PAD, "precision": precision}
                for name, job in JOBS.items():
                    is_shared = shape == LARGE and job.algorithm == "ppo"
                    job = dataclasses.replace(job, **ours, shared_critic=is_shared, iterations=3)
                    result["jobs"][f"{shape} {name}"] = run_job(job, shape, Path(folder, name), deadline)
                    write(json.dumps(result, indent=2))
    verdicts = [*result["checks"].values(), *(job.get("ding_rlhf", {}) for job in result["jobs"].values())]
    result["passed"] = all(verdict.get("passed", True) for verdict in verdicts)
    write(json.dumps(result, indent=2))
    print(json.dumps(result, indent=2))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
