"""Writes what rank 0 holds under each config: live tensors by kind, and its peak private memory while loading."""

import ctypes
import gc
import json
import sys
import threading
from pathlib import Path

import torch

from ding_rlhf.bonus import PPOF
from ding_rlhf.distributed import ranks

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def private_bytes():
    """Without pages mapped from the model's file, which all ranks share and the system can drop."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def storages(tensors):
    """Return the size in bytes of each storage, by its address."""
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def live():
    """Return the storages of all tensors and gradients in this process."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
    return storages([*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None)])


def weights(*models):
    return storages(getattr(p, "ds_tensor", p) for model in models for p in model.parameters())


def load(agent):
    """Load the agent's models. Returns the peak of private memory that this adds, and the storages that it leaves."""
    earlier = live()
    samples, done, before = [], threading.Event(), private_bytes()

    def sample():
        while not done.wait(0.001):
            samples.append(private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    _ = agent.policy, agent.reward
    done.set()
    return max(samples) - before, live().keys() - earlier.keys()


def weigh(agent, loading_peak, loaded):
    """Train the agent, and return the bytes that it holds by kind. `loaded` is the storages that its loading left."""
    others = live().keys() - loaded
    found = {"loading peak": loading_peak, "gradients": 0}
    policy, ((scorer, _),) = agent.policy, agent.reward.parts.values()
    engine, backward = policy.engine, policy.engine.backward

    def weighing_backward(loss, last):
        backward(loss, last)
        adam = engine._adam if policy.model.sharding.zero_stage else engine._optimizer
        parts = {"weights": weights(policy.model), "frozen models": weights(policy.reference, scorer.model)}
        state = storages(t for master, moments in adam.state.items() for t in (master, *moments.values()))
        parts["optimizer"] = {place: size for place, size in state.items() if place not in parts["weights"]}
        found.update({name: sum(part.values()) for name, part in parts.items()})
        if engine.steps:  # all else that is alive: the gradients, and any buffer beside them
            rest = sum(size for place, size in live().items() if place not in others) - sum(found[n] for n in parts)
            found["gradients"] = max(found["gradients"], rest)

    engine.backward = weighing_backward
    agent.train()
    return found


# All stay alive, so that freeing one does not hide what the next takes. The first only warms the process up.
agents = [PPOF(cfg=config) for config in json.loads(Path(sys.argv[1]).read_text())]
weigh(agents[0], *load(agents[0]))
gc.collect()
gc.freeze()  # so that `live` need not walk the imported libraries
loads = [load(agent) for agent in agents[1:]]
# The peaks are measured, so the allocator may now keep freed blocks, which saves a page fault for every page used.
for option, size in ((M_MMAP_THRESHOLD, 2**25), (M_TRIM_THRESHOLD, 2**30)):
    ctypes.CDLL(None).mallopt(option, size)
results = [weigh(agent, *loaded) for agent, loaded in zip(agents[1:], loads, strict=True)]
if ranks.is_main():
    Path("weighed.json").write_text(json.dumps(results))
