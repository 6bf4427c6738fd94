"""What a start finds out only as it builds the run, found out for a dry run, which builds and writes nothing."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from ding_rlhf.bonus.agent import Agent
from ding_rlhf.bonus.edits import Edit
from ding_rlhf.bonus.step_names import stand_ins
from ding_rlhf.config.schema import RLConfig
from ding_rlhf.errors import InputError, ResourceError, blaming
from ding_rlhf.framework import OnlineRLContext, Pipeline
from ding_rlhf.framework.order import check_order
from ding_rlhf.framework.step import by_name, flatten
from ding_rlhf.net.client import HttpClient

_REACH_SECONDS = 10.0


def check_edited_order(agent: Agent) -> None:
    """Refuse `middleware` edits that put a step in a wrong place, or take out one that another needs."""
    edits = [Edit(entry, agent.part_names) for entry in agent.cfg.middleware]
    if any(edit.makes_its_step for edit in edits):
        return  # what such a step reads and writes is known only once it is made, which may need the models
    pipeline = Pipeline(stand_ins(agent.step_names))
    for edit in edits:
        edit.put(pipeline, functools.partial(edit.step, dict.fromkeys(agent.part_names)))
    check_order(by_name(flatten(pipeline)), OnlineRLContext().kept())


def check_folders(agent: Agent) -> None:
    """Refuse a folder that the run could not make, or write in."""
    folders = {"exp_name": agent.cfg.exp_name or "runs"}
    if isinstance(agent.cfg, RLConfig) and agent.cfg.sampler and agent.cfg.sampler.weights:
        folders["sampler.weights"] = agent.cfg.sampler.weights
    for key, name in folders.items():
        folder = Path(name).expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write to {folder} ({key}): {nearest} is not a folder that you may write in.")


def reach_servers(agent: Agent) -> None:
    """Refuse a judge or served reward that is down, and a sampler with no server that is up."""
    cfg = agent.cfg
    if not isinstance(cfg, RLConfig):
        return
    evaluating = cfg.eval.reward if cfg.eval.freq else None
    for key, parts in (("reward", cfg.reward), ("eval.reward", evaluating or [])):
        for number, part in enumerate(parts):
            if part.url:
                with blaming(f"{key}.{number}"):
                    _reach_any([part.url])
    if cfg.sampler is not None:
        with blaming("sampler"):
            _reach_any(cfg.sampler.urls)


def _reach_any(urls: Sequence[str]) -> None:
    faults = []
    for url in urls:
        fault = HttpClient(url, timeout=_REACH_SECONDS).why_unreachable()
        if fault is None:
            return
        faults.append(f"The server at {url} cannot be reached: {fault}.")
    raise ResourceError(" ".join(faults))
