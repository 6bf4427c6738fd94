"""Runs' configs as tables."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ding_rlhf.report.run import Run
from ding_rlhf.report.shorten import clipped


def settings(run: Run) -> dict[str, str]:
    return {key: _setting(value) for key, value in run.config.items() if value not in (None, [], {})}


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Of the runs that have a config. An unset key equals one that an older release did not have."""
    configs = [run.config for run in runs if run.config]
    keys = dict.fromkeys(key for run in runs for key in settings(run) if key != "exp_name")
    return {
        key: [_setting(config.get(key)) for config in configs]
        for key in keys
        if any(config.get(key) != configs[0].get(key) for config in configs)
    }


def _setting(value: Any) -> str:
    if value is None:
        return "not set"
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str), 600)
