"""The start-up choice of a decode loop."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence

import torch

from ding_rlhf.distributed.hardware import has_cuda_graphs
from ding_rlhf.generation.local.engine import decode_eagerly, decode_with_graphs
from ding_rlhf.generation.local.fallback import decode_with_generate, decode_without_cache
from ding_rlhf.generation.protocol import SamplingParams
from ding_rlhf.generation.sequence import SequenceState, StopConditions
from ding_rlhf.model.causal import CausalLM
from ding_rlhf.model.pairs import Pair
from ding_rlhf.model.probe import differs, failure_reason, probe_pairs

log = logging.getLogger(__name__)
DecodeLoop = Callable[[CausalLM, Sequence[Sequence[SequenceState]], SamplingParams, int], None]


def choose_loop(model: CausalLM) -> DecodeLoop:
    """The fastest loop whose log-probs are the model's."""
    loops: dict[str, DecodeLoop] = {}
    if model.packed and has_cuda_graphs(model.device):
        loops["CUDA graphs"] = decode_with_graphs
    if model.packed:
        loops["the tuned decode loop"] = decode_eagerly
    loops["transformers' generate"] = decode_with_generate
    for name, loop in loops.items():
        why_not = failure_reason(functools.partial(_compare, model, loop))
        if why_not is None:
            log.info("The sampler runs on %s.", name)
            return loop
        log.info("The sampler cannot use %s, because %s.", name, why_not)
    log.warning("The sampler runs the whole text again for each token, which is slow.")
    return decode_without_cache


@torch.no_grad()
def _compare(model: CausalLM, loop: DecodeLoop) -> str | None:
    params = SamplingParams(max_new_tokens=min(5, model.context // 2))
    rules = StopConditions(params.max_new_tokens)
    groups = [[SequenceState(pair.prompt, key, rules) for key in range(2)] for pair in probe_pairs(model.hf)[1]]
    loop(model, groups, params, 4)
    drafts = [draft for group in groups for draft in group]
    stock = model([Pair(draft.prompt, draft.ids) for draft in drafts])[0].log_probs
    sampled = torch.tensor([log_prob for draft in drafts for log_prob in draft.log_probs], device=stock.device)
    return "its log-probs differ from the model's" if differs(sampled, stock, model.hf.dtype) else None
