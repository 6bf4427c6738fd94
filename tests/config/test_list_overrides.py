import pytest

from ding_rlhf.config.layers import apply_overrides
from ding_rlhf.config.schema import RLConfig


@pytest.mark.parametrize(("text", "value"), [("[q_proj, v_proj]", ["q_proj", "v_proj"]), ("all-linear", "all-linear")])
def test_an_optional_list_of_text_takes_a_list_or_one_item(text, value):
    found = apply_overrides({}, [f"model.lora.target_modules={text}"], RLConfig)
    assert found == {"model": {"lora": {"target_modules": value}}}
