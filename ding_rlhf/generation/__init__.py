"""Samplers, which draw answers from the policy. Collectors and envs see only the protocols in `protocol.py`.

    protocol.py   The `Sampler` protocol, its requests and its results. Start here.
    sequence.py   The state of a sequence being generated, and its stop conditions.
    local/        `LocalSampler`, which decodes in this process with a KV cache and continuous batching.
    servers/      `ServerSampler`, a client of vLLM, SGLang, llama.cpp or an OpenAI-style API.
    sync/         How the learner's weights reach a sampler that holds its own copy.

A new sampler goes in a folder beside `local/` and `servers/`, and subclasses nothing. It needs `chat`, `context` and
`complete` (`Sampler`). For tool use and other multi-turn envs it also needs `multi_turn` (`MultiTurnSampler`), and for
sampling while the learner trains, a `detached()` method that returns a `DetachedSampler`. `check_fits` and
`StopConditions` give it the same refusals and stopping rules as the others. Collectors sample from `policy.sampler`:
by default a `policy.sampler.PolicySampler`, which shares the requests among the ranks. `bonus/policy.py` chooses the
sampler for a config.

Another kind of inference server needs no new sampler: add a backend in `servers/`.
"""

from ding_rlhf.generation.local.sampler import LocalSampler
from ding_rlhf.generation.protocol import Completion, Request, Sampler, Samples, SamplingParams

__all__ = ["Completion", "LocalSampler", "Request", "Sampler", "Samples", "SamplingParams"]
