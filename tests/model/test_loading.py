import json
from pathlib import Path

import pytest
import transformers

import tiny
from ding_rlhf.model.loading import UNLIMITED, ModelSource, config_value, context_length


def test_a_tensor_is_read_from_the_file_that_transformers_loads_and_not_by_a_stale_index(tmp_path):
    model = tiny.lm("llama")
    folder = Path(tiny.save(model, tmp_path))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"old": "gone.safetensors"}}))
    assert ModelSource(folder).tensor("model.norm.weight").equal(model.model.norm.weight)


@pytest.mark.parametrize("unusable", [None, 0, -1, "auto", [8, 8]])
def test_a_config_value_is_the_first_positive_number(unusable):
    config = transformers.PreTrainedConfig(max_seq_len=unusable, n_inner=7)
    assert (config_value(config, "max_seq_len", "n_inner"), context_length(config)) == (7, UNLIMITED)
