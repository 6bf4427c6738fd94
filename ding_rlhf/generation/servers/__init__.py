"""Sampling on inference servers: vLLM, SGLang, llama.cpp, and any other that speaks OpenAI's completions."""

from ding_rlhf.generation.servers.pool import ServerPool
from ding_rlhf.generation.servers.sampler import ServerSampler, TimedAnswer

__all__ = ["ServerPool", "ServerSampler", "TimedAnswer"]
