"""scripts/check_gpu.py, on a model small enough for a CPU."""

import json
import sys
from pathlib import Path

import pytest

import launching

SCRIPT = Path(__file__).parents[1] / "scripts/check_gpu.py"


@pytest.mark.slow
def test_every_check_and_job_passes_on_a_tiny_model(tmp_path):
    launching.finish(launching.start([sys.executable, SCRIPT, tmp_path / "result.json", "--tiny"]))
    assert json.loads((tmp_path / "result.json").read_text())["passed"]
