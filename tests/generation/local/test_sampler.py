import dataclasses

import pytest
import torch
from transformers import LlamaTokenizer

import tiny
from ding_rlhf import InputError
from ding_rlhf.data import ChatFormat
from ding_rlhf.distributed import hardware
from ding_rlhf.generation import LocalSampler
from ding_rlhf.generation.local.loops import decode_eagerly, decode_with_generate, decode_without_cache
from ding_rlhf.generation.sequence import StopConditions

PROMPTS = [row["prompt"] for row in tiny.ROWS]


def sampler(kind="llama", tokenizer=None, model=None, **options):
    return LocalSampler(model or tiny.lm(kind), tokenizer or tiny.tokenizer(), **options)


def assert_same_answers(first, second):
    assert (first.ids, first.finish_reasons) == (second.ids, second.finish_reasons)
    torch.testing.assert_close(first.padded()[1], second.padded()[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.3}, {"min_new_tokens": 3}]
)
def test_answers_do_not_depend_on_the_loop_the_batch_or_the_burst(kind, params, monkeypatch):
    def answers(chosen):
        return chosen.generate(PROMPTS, n=3, max_new_tokens=14, stop_ids=range(3, 8), **params)

    expected = answers(sampler(kind))
    assert len(set(map(len, expected.ids))) > 4  # so that room frees up at different times
    for rows in (2, 7):
        assert_same_answers(answers(sampler(kind, max_rows=rows)), expected)
    for loop in (decode_with_generate, decode_without_cache):
        fallback = sampler(kind, path="plain")
        fallback._loop = loop
        assert_same_answers(answers(fallback), expected)
    monkeypatch.setattr(hardware, "_CPU", dataclasses.replace(hardware._CPU, decode_burst=8))  # as on a GPU
    assert_same_answers(answers(sampler(kind, max_rows=9)), expected)


def test_each_prompt_runs_once_and_finished_answers_run_no_more():
    local, fed = sampler(), []
    local.model.hf.get_input_embeddings().register_forward_hook(lambda _, inputs, out: fed.append(inputs[0].numel()))
    samples = local.generate(PROMPTS, n=4, max_new_tokens=12, stop_ids=range(3, 9))
    assert sum(fed[1:]) == sum(map(len, PROMPTS)) + sum(len(ids) - 1 for ids in samples.ids)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_equals_stock_generate(penalty):
    model, ids = tiny.lm("gpt2"), [5, 6, 7]
    options = {"max_new_tokens": 15, "repetition_penalty": penalty}
    expected = model.generate(torch.tensor([ids]), do_sample=False, pad_token_id=0, **options)[0, 3:].tolist()
    assert sampler(model=model).generate(ids, temperature=0, **options).ids == [expected]


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_checkpoints_generation_config_does_not_leak_in(path):
    leaky = tiny.lm("llama")
    leaky.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=[9], min_length=9)
    assert_same_answers(*(sampler(model=m, path=path).generate(PROMPTS, max_new_tokens=8) for m in (leaky, None)))
    assert leaky.generation_config.top_k == 1


def test_every_stop_id_stops_and_the_reason_is_recorded():
    model = tiny.lm("llama", spread=0.05)
    model.generation_config.eos_token_id = [5, 6]
    samples = sampler(model=model).generate("a", n=200, max_new_tokens=8, stop_ids=[7])
    stops = {0, 5, 6, 7}
    assert {s.ids[-1] for s in samples if s.finish_reason == "stop"} == stops
    assert not any(stops & set(s.ids[:-1]) for s in samples)
    cut = [s for s in samples if s.finish_reason == "length"]
    assert cut
    assert all(len(s.ids) == 8 and s.ids[-1] not in stops for s in cut)  # no end token is forced on them
    assert not set("cde") & set("".join(samples.texts))


def test_a_stop_string_may_span_tokens():
    free = sampler().generate("hello", max_new_tokens=20).texts[0]
    stopped = sampler().generate("hello", max_new_tokens=20, stop_strings=free[4:7])
    assert stopped.texts == [free[: free.index(free[4:7]) + 3]]
    assert stopped.finish_reasons == ["stop_string"]


def test_min_new_tokens_holds_back_stop_ids_as_stock_generate_does_and_leaves_log_probs_whole():
    model, ids = tiny.lm("gpt2"), [5, 6, 7]
    local = sampler(model=model)
    stops = local.generate(ids, temperature=0, max_new_tokens=3).ids[0]
    options = {"max_new_tokens": 15, "min_new_tokens": 4}
    expected = model.generate(torch.tensor([ids]), do_sample=False, pad_token_id=0, eos_token_id=[0, *stops], **options)
    assert local.generate(ids, temperature=0, stop_ids=stops, **options).ids == [expected[0, 3:].tolist()]
    samples = local.generate(PROMPTS, n=4, stop_ids=range(3, 30), **options)
    assert min(map(len, samples.ids)) == 5  # the stop token is not one of the four
    torch.testing.assert_close(local.score(samples.prompt_ids, samples.ids).padded()[1], samples.padded()[1])


def test_a_stop_string_counts_only_if_it_ends_at_or_after_min_new_tokens():
    chat, text = ChatFormat(tiny.tokenizer()), "abcdabab"
    ids = chat.encode(text)
    for min_tokens, expected in enumerate([2, 2, 2, 6, 6, 6, 6, 8, 8]):
        stop = StopConditions(99, stop_strings=["ab", "never said"], chat=chat, min_tokens=min_tokens)
        assert next(end for end in range(1, 9) if stop.finish_reason([5], ids[:end])) == expected


@pytest.mark.parametrize("loop", [decode_eagerly, decode_with_generate, decode_without_cache])
def test_watch_gets_each_token_as_it_is_sampled_and_may_stop_the_call(loop):
    local, events = sampler(), []
    local._loop, options = loop, {"n": 2, "max_new_tokens": 6, "stop_ids": range(3, 9)}
    local.model.hf.get_input_embeddings().register_forward_hook(lambda *_: events.append(None))
    samples = local.generate(PROMPTS, watch=events.append, **options)
    for number, sample in enumerate(samples):
        streamed = [token for token in events if token and (token.prompt, token.answer) == divmod(number, 2)]
        assert [token.id for token in streamed] == sample.ids
        assert [token.finish_reason for token in streamed] == [None] * (len(streamed) - 1) + [sample.finish_reason]
    assert None in events[next(place for place, token in enumerate(events) if token) :]  # the model ran on
    with pytest.raises(ZeroDivisionError):
        local.generate(PROMPTS, watch=lambda token: 1 / 0, **options)
    assert_same_answers(local.generate(PROMPTS, **options), samples)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_ids_past_the_tokenizer_are_masked_in_sampling_and_scoring(path):
    model = tiny.lm("llama", vocab_size=4 * tiny.VOCAB)
    local = sampler(model=model, path=path)
    samples = local.generate(PROMPTS, max_new_tokens=10)
    assert max(map(max, samples.ids)) < tiny.VOCAB
    torch.testing.assert_close(local.score(PROMPTS, samples.ids).padded()[1], samples.padded()[1])
    expected = tiny.stock_log_probs(model, samples.prompt_ids[0], samples.ids[0])
    torch.testing.assert_close(torch.tensor(samples.log_probs[0]), expected)


def test_text_ids_and_messages_are_all_prompts_and_get_one_start_token():
    local = sampler(tokenizer=tiny.tokenizer(bos=True, template=tiny.TEMPLATE))
    messages = [{"role": "user", "content": "hi"}]
    samples = local.generate(["hi", [1, 10, 11], messages, torch.tensor([4])], max_new_tokens=1)
    assert [local.chat.decode(ids, specials=True) for ids in samples.prompt_ids] == [
        "<bos>hi",
        "<bos>hi",
        "<bos>u:hi<eos>a:",
        "b",
    ]
    assert local.generate(messages, max_new_tokens=1).prompt_ids == samples.prompt_ids[2:3]


def test_given_answers_are_scored_and_come_ragged_or_padded():
    local = sampler()
    scored = local.score(["ab", "c"], ["de", [7, 8, 0]], temperature=0.5)
    ids, log_probs, mask = scored.padded(pad_id=-1)
    assert (ids.tolist(), mask.sum(1).tolist()) == ([[6, 7, -1], [7, 8, 0]], [2, 3])
    torch.testing.assert_close(log_probs[0, :2], tiny.stock_log_probs(local.model.hf, [3, 4], [6, 7], 0.5))


def test_a_seed_repeats_and_another_differs(models):
    local = LocalSampler(models["actor"])
    first, again, other = (local.generate(["a", "a"], n=2, seed=seed, max_new_tokens=12).ids for seed in (1, 1, 2))
    assert first == again
    assert len({tuple(ids) for ids in first + other}) == 8


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "Prompt 1 is empty"),
        ([5, 999], {}, "outside the vocabulary"),
        ("abc", {"max_new_tokens": 126}, "context of 128"),
        ("abc", {"top_p": 0}, "top_p must be"),
        ("abc", {"min_new_tokens": 1, "stop_ids": range(tiny.VOCAB)}, "every token is a stop id"),
        ("abc", {"n": 0}, "n must be"),
        ([{"role": "user"}], {}, "content"),
    ],
)
def test_bad_requests_are_refused(prompt, params, message):
    with pytest.raises(InputError, match=message):
        sampler().generate(prompt, **params)


@pytest.mark.parametrize(("prompt", "answer"), [("你好", "世界"), ("a 😀\n", "\na"), ("a", " a")])
def test_an_answer_keeps_its_leading_space_and_bytes_under_a_sentencepiece_tokenizer(prompt, answer):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    chat = ChatFormat(LlamaTokenizer({piece: number for number, piece in enumerate(pieces)}, [("▁", "a")]))
    assert chat.decode(chat.encode_answer(answer, after=prompt), after=chat.encode(prompt)) == answer


def test_the_fallback_loops_round_their_logits_no_more_than_the_learner_in_bf16():
    model = tiny.lm("bloom")
    model.transformer.ln_f.bias.data[0], model.transformer.ln_f.weight.data[0] = 20, 0
    model.lm_head.weight.data[:, 0] = -10  # every logit near -200
    local = sampler(model=model.bfloat16())
    for local._loop in (decode_with_generate, decode_without_cache):
        samples = local.generate(PROMPTS, max_new_tokens=5)
        torch.testing.assert_close(samples.padded()[1], local.score(PROMPTS, samples.ids).padded()[1], atol=0.1, rtol=0)
