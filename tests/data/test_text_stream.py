import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import tiny
from ding_rlhf.data import ChatFormat
from ding_rlhf.data.chat.detokenize import TextStream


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
