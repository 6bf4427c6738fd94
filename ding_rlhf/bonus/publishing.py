"""What a run tells the world: the config's loggers, and the settings for them and for its model card."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ding_rlhf.config.layers import as_dict
from ding_rlhf.config.stored import storable
from ding_rlhf.framework import Middleware

if TYPE_CHECKING:
    from ding_rlhf.bonus.agent import Agent


def loggers(agent: Agent) -> Iterator[Middleware]:
    from ding_rlhf.monitoring.tensorboard_logger import online_logger
    from ding_rlhf.monitoring.wandb_logger import wandb_online_logger

    section = agent.cfg.log
    samples = getattr(section, "samples", 0)
    if section.wandb is not None:
        config = {"stage": agent.stage, **storable(as_dict(agent.cfg))}
        yield wandb_online_logger(agent.folder, config=config, samples=samples, **dict(section.wandb))
    if section.tensorboard:
        yield online_logger(agent.folder, samples=samples)
