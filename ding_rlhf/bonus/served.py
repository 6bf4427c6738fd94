"""The samplers that a config's `sampler` section describes."""

from __future__ import annotations

from typing import Any

from ding_rlhf.bonus.sampler_schema import Servers
from ding_rlhf.errors import blaming
from ding_rlhf.generation.servers import ServerPool, ServerSampler


def server_pool(section: Servers) -> ServerPool:
    options = section.model_dump(exclude={"weights"})
    if len(section.api_key_env or ()) == 1:
        options["api_key_env"] *= len(section.urls)
    with blaming("sampler"):
        return ServerPool(**options)


def server_sampler(section: Servers, actor: str, **options: Any) -> ServerSampler:
    """It loads no weights and pushes none. `options` are `ServerSampler`'s."""
    pool = server_pool(section)
    with blaming("model.actor"):
        return ServerSampler(pool, actor, **options)
