import sys

import pytest

import tiny
from ding_rlhf.bonus import PPOF
from ding_rlhf.errors import InputError
from ding_rlhf.generation.sync.gguf_writer import check_convertible


@pytest.mark.parametrize(
    ("kind", "overrides", "named"),
    [
        ("gemma2", {}, "A gemma2 model cannot"),
        ("mistral", {}, "a sliding window"),
        ("llama", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}, "yarn RoPE"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "attention scales"),
    ],
)
def test_a_model_that_would_come_out_wrong_is_refused(kind, overrides, named):
    with pytest.raises(InputError, match=named):
        check_convertible(tiny.config(kind, **overrides))


def test_a_missing_extra_is_named_before_training(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match="pip install gguf"):
        PPOF(cfg=config | {"sampler": {"server": "llama_cpp", "urls": "http://localhost:1", "weights": "w"}}).train()
