"""Samplers, behind one protocol."""

from ding_rlhf.generation.local.sampler import LocalSampler
from ding_rlhf.generation.protocol import Completion, Request, Sampler, Samples, SamplingParams

__all__ = ["Completion", "LocalSampler", "Request", "Sampler", "Samples", "SamplingParams"]
