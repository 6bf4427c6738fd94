"""`health_check`: the step that warns of signs of trouble while a run trains."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

from ding_rlhf.distributed import ranks
from ding_rlhf.errors import check_choice
from ding_rlhf.framework import Context, Middleware, declare
from ding_rlhf.monitoring.monitor import Monitor
from ding_rlhf.monitoring.signs import SIGNS

log = logging.getLogger(__name__)


def health_check(patience: int = 3, ignore: Collection[str] = ()) -> Middleware:
    """Warn of each sign of trouble in `ctx.metrics`, with the evidence and the setting to try.

    A sign that one iteration can show must last `patience` iterations; trends take longer.
    `ignore` lists signs to skip.
    """
    for name in {ignore} if isinstance(ignore, str) else ignore:
        check_choice("warning", name, SIGNS)
    monitor = Monitor(patience, ignore)

    def report(ctx: Context) -> None:
        for found in monitor.add({**ctx.metrics, "iter": ctx.iteration}):
            if ranks.is_main():
                log.warning(f"{found.title} ({found.name}, since iteration {found.since}). {found.seen} {found.remedy}")

    listeners = {"report": report, "new_scale": lambda ctx: monitor.begin_new_scale()}
    step: Any = declare(name="health_check", on=listeners)(lambda ctx: None)
    step.state_dict, step.load_state_dict = monitor.state_dict, monitor.load_state_dict
    return step
