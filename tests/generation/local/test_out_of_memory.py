"""A device that runs out of memory, in the middle of a forward pass."""

import itertools
import weakref

import pytest
import torch

from ding_rlhf import ResourceError
from ding_rlhf.generation.local.kv_cache import KVCache
from ding_rlhf.generation.local.loops import (
    decode_eagerly,
    decode_with_generate,
    decode_with_graphs,
    decode_without_cache,
)
from episodes import PARAMS, REQUESTS, assert_same_turns, play, sampler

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
def test_answers_continue_unchanged_and_no_token_is_streamed_twice(loop, passes, caplog):
    local, streamed = sampler("gpt2", loop), []
    expected = dict(enumerate(local.complete(REQUESTS, PARAMS)))
    run_out(local, passes)
    assert_same_turns(dict(enumerate(local.complete(REQUESTS, PARAMS, streamed.append))), expected)
    assert len(streamed) == sum(len(answer.ids) for group in expected.values() for answer in group)
    assert caplog.text.count("ran out of memory") == len(passes)
    assert local._limit.rows == sum(request.n for request in REQUESTS) // 2 ** len(passes)


@pytest.mark.parametrize(
    ("loop", "passes"), [(decode_eagerly, {14, 25}), (decode_with_graphs, {20}), (decode_with_generate, {17})]
)
def test_multi_turn_episodes_continue_unchanged(loop, passes, caplog):
    local = sampler("gpt2", loop)
    expected, _ = play(local)
    run_out(local, passes)
    assert_same_turns(play(local)[0], expected)
    assert caplog.text.count("ran out of memory") == len(passes)


def test_an_answer_that_cannot_fit_alone_is_named_and_does_not_slow_later_calls():
    local = sampler("gpt2", max_rows=8)
    with run_out(local, range(1000)), pytest.raises(ResourceError, match="one answer at a time"):
        local.complete(REQUESTS, PARAMS)
    assert local._limit.rows == 8


def test_a_copy_for_another_thread_captures_no_graph():
    local = sampler("gpt2", decode_with_graphs)
    assert (local.with_model(local.model, graphs=False)._loop, local.with_model(local.model)._loop) == (
        decode_eagerly,
        decode_with_graphs,
    )


def test_a_session_frees_its_failed_cache_before_it_sizes_the_next(monkeypatch):
    local, caches, alive = sampler("gpt2", decode_eagerly), weakref.WeakSet(), []
    tokens_that_fit = KVCache.tokens_that_fit

    def note(cache):
        alive.append(len(caches))
        caches.add(cache)
        return tokens_that_fit(cache)

    monkeypatch.setattr(KVCache, "tokens_that_fit", note)
    run_out(local, {14})
    play(local)
    assert alive == [0, 0]
