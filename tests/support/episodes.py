"""A local sampler on a tiny model, and scripted multi-turn episodes to play on it."""

import random

import torch

import tiny
from ding_rlhf.generation import LocalSampler, Request, SamplingParams

PARAMS = SamplingParams(max_new_tokens=7, stop_ids=range(3, 9))
REQUESTS = [Request(tiny.tokenizer()(row["prompt"]).input_ids, 1 + key % 3, key) for key, row in enumerate(tiny.ROWS)]


def sampler(kind="llama", loop=None, **options):
    local = LocalSampler(tiny.lm(kind), tiny.tokenizer(), **options)
    local._loop = loop or local._loop
    return local


def play(local, pace=0, params=PARAMS):
    """Return each episode's turns and replies. Replies depend only on its number; `pace` seeds when they come."""
    timing, unbegun, turns, replies, waiting = random.Random(pace), REQUESTS[::-1], {}, {}, []
    with local.multi_turn(params) as session:
        while unbegun or waiting or session.busy:
            while unbegun and timing.random() < 0.6:
                for number in session.begin(unbegun.pop()):
                    script, turns[number] = random.Random(number), []
                    replies[number] = [script.choices(range(9, 40), k=script.choice([0, 1, 4, 19])) for _ in range(3)]
            for number, turn in session.advance():
                turns[number].append(turn)
                waiting.append(number)
            for number in [number for number in waiting if timing.random() < 0.3]:
                waiting.remove(number)
                if len(turns[number]) > number % 4:
                    session.end(number)
                else:
                    session.reply(number, replies[number][len(turns[number]) - 1])
    return turns, replies


def assert_same_turns(found, expected):
    found, expected = ([turn for each in turns.values() for turn in each] for turns in (found, expected))
    assert [(turn.ids, turn.finish_reason) for turn in found] == [(turn.ids, turn.finish_reason) for turn in expected]
    torch.testing.assert_close(*([turn.log_probs for turn in turns] for turns in (found, expected)), atol=1e-4, rtol=0)
