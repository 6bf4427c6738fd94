"""Checks that only a dry run makes, because a real start finds these faults by itself: folders and servers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ding_rlhf.config.schema import RLConfig, RunConfig
from ding_rlhf.errors import InputError, ResourceError, blaming
from ding_rlhf.net.client import HttpClient

_CONNECT_SECONDS = 10.0


def check_folders(cfg: RunConfig) -> None:
    """Refuse a folder that the run could not create or write in."""
    folders = {"exp_name": cfg.exp_name or "runs"}
    if isinstance(cfg, RLConfig) and cfg.sampler and cfg.sampler.weights:
        folders["sampler.weights"] = cfg.sampler.weights
    for key, name in folders.items():
        folder = Path(name).expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write to {folder} ({key}): {nearest} is not a folder that you may write in.")


def check_servers(cfg: RunConfig) -> None:
    """Refuse a judge or served reward that is down, and a sampler with no server that is up."""
    if not isinstance(cfg, RLConfig):
        return
    eval_parts = cfg.eval.reward if cfg.eval.freq else None
    for key, parts in (("reward", cfg.reward), ("eval.reward", eval_parts or [])):
        for number, part in enumerate(parts):
            if part.url:
                with blaming(f"{key}.{number}"):
                    _require_any_reachable([part.url])
    if cfg.sampler is not None:
        with blaming("sampler"):
            _require_any_reachable(cfg.sampler.urls)


def _require_any_reachable(urls: Sequence[str]) -> None:
    faults = []
    for url in urls:
        fault = HttpClient(url, timeout=_CONNECT_SECONDS).why_unreachable()
        if fault is None:
            return
        faults.append(f"The server at {url} cannot be reached: {fault}.")
    raise ResourceError(" ".join(faults))
