"""A device that runs out of memory, in the middle of a forward pass."""

import itertools

import pytest
import torch
from generation.test_dialogues import PARAMS, REQUESTS, assert_same_turns, converse, sampler

from ding_rlhf import ResourceError
from ding_rlhf.generation.local.engine import decode_eagerly, decode_with_graphs
from ding_rlhf.generation.local.fallback import decode_with_generate, decode_without_cache

LOOPS = [decode_eagerly, decode_with_graphs, decode_with_generate, decode_without_cache]


def run_out(local, passes):
    """In these passes, after the last layer has stored its keys."""
    numbers = itertools.count()

    def fail(*_):
        if next(numbers) in passes:
            raise torch.OutOfMemoryError

    return local.model.hf.base_model.h[-1].mlp.register_forward_hook(fail)


@pytest.mark.parametrize("passes", [{1}, {3, 6}])
@pytest.mark.parametrize("loop", LOOPS)
def test_answers_go_on_unchanged_and_no_token_is_heard_twice(loop, passes, caplog):
    local, heard = sampler("gpt2", loop), []
    expected = dict(enumerate(local.complete(REQUESTS, PARAMS)))
    run_out(local, passes)
    assert_same_turns(dict(enumerate(local.complete(REQUESTS, PARAMS, heard.append))), expected)
    assert len(heard) == sum(len(answer.ids) for group in expected.values() for answer in group)
    assert caplog.text.count("ran out of memory") == len(passes)
    assert local._limit.rows == sum(request.n for request in REQUESTS) // 2 ** len(passes)


@pytest.mark.parametrize(
    ("loop", "passes"), [(decode_eagerly, {14, 25}), (decode_with_graphs, {20}), (decode_with_generate, {17})]
)
def test_dialogues_go_on_unchanged(loop, passes, caplog):
    local = sampler("gpt2", loop)
    expected, _ = converse(local)
    run_out(local, passes)
    assert_same_turns(converse(local)[0], expected)
    assert caplog.text.count("ran out of memory") == len(passes)


def test_an_answer_that_cannot_fit_alone_is_named_and_does_not_slow_later_calls():
    local = sampler("gpt2", max_rows=8)
    with run_out(local, range(1000)), pytest.raises(ResourceError, match="one answer at a time"):
        local.complete(REQUESTS, PARAMS)
    assert local._limit.rows == 8


def test_a_twin_for_another_thread_captures_no_graph():
    local = sampler("gpt2", decode_with_graphs)
    assert (local.on(local.model, graphs=False)._loop, local.on(local.model)._loop) == (
        decode_eagerly,
        decode_with_graphs,
    )
