"""Find signs of trouble in a finished or running run's metrics. It imports no torch.

`diagnose` reads a whole run, and `Monitor` does the same a row at a time. `monitoring/signs.py` has the rules.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ding_rlhf.monitoring.monitor import Finding, Monitor
from ding_rlhf.monitoring.signs import WarningName

__all__ = ["Finding", "Monitor", "WarningName", "diagnose"]


def diagnose(
    rows: Iterable[Mapping[str, Any]], ignore: Collection[str] = (), patience: int = 3, new_scales: Collection[int] = ()
) -> list[Finding]:
    """Return what the rows of a metrics.jsonl show: the findings that still hold, then those that have passed.

    `ignore` names signs to leave out. A sign that one iteration can show must last `patience` iterations. `new_scales`
    has the iterations after which the run was resumed with another reward or evaluation.
    """
    monitor = Monitor(patience, ignore)
    for row in rows:
        monitor.add(row)
        if row.get("iter") in new_scales:
            monitor.begin_new_scale()
    return monitor.findings()
