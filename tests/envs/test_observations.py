from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

import tiny
from ding_rlhf.data import ChatFormat
from ding_rlhf.data.messages import said
from ding_rlhf.data.tool_turns import answering
from ding_rlhf.envs.observations import ObservationEncoder

MARKS = ["<|end|>", "<|start|>", "</tool_response>", "<|", "end|>", "3750916482", "0", "\ud800", "é", " "]
CHAT = ChatFormat(tiny.byte_tokenizer(tiny.CHAT_TEMPLATES["qwen"]))


@given(st.lists(st.sampled_from(MARKS), max_size=6).map("".join), st.booleans())
def test_control_tokens_in_a_result_stay_text(text, inline):
    stop_id = None if inline else 0
    ids = ObservationEncoder(CHAT, 999).encode([said("user", "q")], stop_id, [answering("f", text)], inline, 999).ids
    assert [token for token in ids if token < 5] == ([] if inline else [1, 3, 4, 0, 1])
    assert text.replace("\ud800", "?") in CHAT.decode(ids)


def test_so_does_a_spelling_that_the_tokenizer_normalises_to_one():
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATES["smol"])
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens(AddedToken("<think>", normalized=True))
    (mark,) = tokenizer.encode("<THINK>")
    reply = ObservationEncoder(ChatFormat(tokenizer), 99).encode(
        [said("user", "q")], 0, [answering("f", "<THINK>")], False, 99
    )
    assert mark not in reply.ids
    assert "<think>" in tokenizer.decode(reply.ids)
