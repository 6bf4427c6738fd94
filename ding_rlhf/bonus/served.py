"""The samplers that a config's `sampler` section describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ding_rlhf.bonus.agent import chat_options
from ding_rlhf.config.sampler_schema import Servers
from ding_rlhf.config.schema import RLConfig
from ding_rlhf.distributed import ranks
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.generation import Completion, Request, SamplingParams
from ding_rlhf.generation.servers import ServerPool, ServerSampler
from ding_rlhf.generation.sync.push import check_can_push


class _DividedSampler(ServerSampler):
    """Each rank sends a share of the requests, and all get every answer."""

    def complete(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        complete = super().complete
        return ranks.divide(requests, [one.n for one in requests], lambda mine: complete(mine, params), "sampling")


def server_pool(section: Servers) -> ServerPool:
    options = section.model_dump(exclude={"weights"})
    if len(section.api_key_env or ()) == 1:
        options["api_key_env"] *= len(section.urls)
    with blaming("sampler"):
        return ServerPool(**options)


def server_sampler(cfg: RLConfig) -> ServerSampler:
    """It loads no weights and pushes none."""
    assert cfg.sampler is not None
    pool, model = server_pool(cfg.sampler), cfg.model
    with blaming("model.actor"):
        return _DividedSampler(pool, model.actor, trust_remote_code=model.trust_remote_code, **chat_options(cfg))


def check_servers(section: Servers, config: Any, samplings: Sequence[SamplingParams], trains: bool) -> None:
    """What can be refused before any weights are loaded. `config` is the actor's."""
    pool = server_pool(section)
    with blaming("sampler"):
        if trains or section.weights is not None:
            check_can_push(pool, config)
        if trains and section.weights is None:
            raise InputError(
                "Training needs sampler.weights: a folder that the servers see at the same path. For llama_cpp it is "
                "the server's --models-dir."
            )
        for params in samplings:
            pool.check_supported(params)
