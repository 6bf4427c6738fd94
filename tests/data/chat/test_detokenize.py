import json

import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import runs
import tiny
from ding_rlhf.data import ChatFormat
from ding_rlhf.data.chat.detokenize import TextStream, TokenTexts
from ding_rlhf.run.rollouts import rollouts
from ding_rlhf.strict_json import json_line


def with_byte_fallback():
    """As Llama 2's: a text loses its leading space, and one bad byte garbles its whole run of bytes."""
    pieces = ["<eos>", "▁", *"abc", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


CHATS = {"bytes": ChatFormat(tiny.byte_tokenizer(None)), "fallback": ChatFormat(with_byte_fallback())}
texts = st.text("ab é語🙂\n", min_size=1, max_size=12)


@pytest.mark.parametrize("kind", CHATS)
@given(prompt=texts, answer=texts)
@example(prompt="🙂🙂", answer=" 語é🙂 a")
def test_each_character_comes_whole_and_as_soon_as_it_is(kind, prompt, answer):
    chat = CHATS[kind]
    stream = TextStream(chat, chat.encode(prompt))
    pieces = [stream.add(token) for token in chat.encode_answer(answer, after=prompt)]
    assert [piece for piece in [*pieces, stream.end()] if piece] == list(answer)
    assert stream.text == answer


@pytest.mark.parametrize("kind", CHATS)
def test_an_answer_that_ends_inside_a_character_shows_that(kind):
    stream = TextStream(CHATS[kind])
    assert "".join(map(stream.add, CHATS[kind].encode("aé")[:-1])) == "a"
    assert stream.end() == "\ufffd"


def test_a_special_token_is_shown():
    stream = TextStream(CHATS["bytes"])
    assert "".join(map(stream.add, CHATS["bytes"].encode("a<|start|>b"))) == "a<|start|>b"


TEXTS = st.text("ab \n“é語本🙂", max_size=60)


def byte_level():
    """As GPT-2's: its merges straddle characters."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=263, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator(["語本 “é 語本語本本語 “a 🙂語", "本語", "é語"], trainer)
    return core


def byte_fallback():
    """As Llama 2's, which drops a text's first space."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.mark.parametrize("core", [byte_level(), byte_fallback()])
@given(text=TEXTS)
def test_the_texts_join_to_the_answer(core, text):
    ids = core.encode(text).ids
    texts = TokenTexts(core.decode)(ids)
    assert (len(texts), "".join(texts)) == (len(ids), text)


@given(ids=st.lists(st.integers(0, 262), max_size=80))
def test_any_bytes_read_as_the_tokenizer_decodes_them(ids):
    core = byte_level()
    assert "".join(TokenTexts(core.decode)(ids)) == core.decode(ids)


def test_a_split_character_goes_to_its_last_token():
    core = byte_fallback()
    assert TokenTexts(core.decode)(core.encode("é語 a").ids) == ["", "é", "", "", "語", " a"]


def test_rollouts_hold_the_texts_with_the_stop_token():
    batch = runs.run(runs.up_to_advantages(runs.make_policy()))[0].train_data
    tokenizer = tiny.tokenizer()
    for record in map(json.loads, map(json_line, rollouts(batch, 1, tokenizer))):
        assert record["tokens"] == tokenizer.convert_ids_to_tokens(record["response_ids"])
