"""Different prompts that share a prefix, such as a system prompt."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from ding_rlhf.generation import LocalSampler
from ding_rlhf.model import LanguageVAC, Pair
from ding_rlhf.model.kernels.packing import pack
from ding_rlhf.model.micro_batches import micro_batch_size, plan_micro_batches

PREFIX = list(range(3, 23))
PAIRS = [
    Pair([*PREFIX, 5, 6, 7], [11, 12, 13]),
    Pair([*PREFIX, 9], [4]),
    Pair([*PREFIX, 5, 6, 7], [20, 21]),
    Pair([*PREFIX, 5], [6, 7, 8, 9]),
]
ends = st.lists(st.integers(0, 2), min_size=1, max_size=5)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_shared_prefix_runs_once_and_gives_the_stock_log_probs_and_gradients(kind):
    model, stock = LanguageVAC(tiny.lm(kind), None, tokenizer=tiny.tokenizer()), tiny.lm(kind)
    assert len(pack(PAIRS).ids) == len(PREFIX) + (3 + 1 + 1) + (2 + 0 + 1 + 3)
    found = model(PAIRS, "compute_actor").log_probs
    expected = torch.cat([tiny.stock_log_probs(stock, *pair) for pair in PAIRS])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(out.sum(), [*m.parameters()]) for out, m in ((found, model), (expected, stock))]
    torch.testing.assert_close(*gradients, atol=5e-4, rtol=1e-3)


def test_the_sampler_runs_it_once_too():
    fast, fallback = (LocalSampler(tiny.lm("gpt2"), tiny.tokenizer(), path=path) for path in ("auto", "plain"))
    fed, prompts = [], [pair.prompt for pair in PAIRS]
    fast.model.hf.get_input_embeddings().register_forward_hook(lambda _, inputs, out: fed.append(inputs[0].numel()))
    found, expected = (sampler.generate(prompts, n=2, max_new_tokens=6) for sampler in (fast, fallback))
    assert (found.ids, fed[1]) == (expected.ids, len(PREFIX) + 5)
    torch.testing.assert_close(found.padded()[1], expected.padded()[1], atol=1e-4, rtol=0)


@given(st.lists(st.tuples(ends, ends), min_size=1, max_size=12), st.integers(1, 80))
def test_a_plan_counts_it_once_in_each_micro_batch(parts, budget):
    pairs = [Pair([*PREFIX, *rest], answer) for rest, answer in parts]
    batches = plan_micro_batches(pairs, budget, packed=True)
    assert sorted(row for rows in batches for row in rows) == list(range(len(pairs)))
    for rows in batches:
        size = len(pack([pairs[row] for row in rows]).ids)
        assert size == micro_batch_size(pairs, rows, packed=True)
        assert size <= budget or len(rows) == 1
    if len(PREFIX) + sum(len(rest) + len(answer) for rest, answer in parts) <= budget:
        assert len(batches) == 1
