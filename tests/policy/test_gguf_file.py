import gguf
import pytest

import tiny
from ding_rlhf.errors import InputError
from ding_rlhf.policy.gguf_file import export_gguf


def test_a_model_is_exported_with_its_weights_but_never_over_a_file(tmp_path):
    model, file = tiny.lm("llama"), tmp_path / "new" / "model.gguf"
    folder = tiny.save(model, tmp_path / "model")
    export_gguf(folder, file)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    assert tensors["token_embd.weight"].tolist() == model.get_input_embeddings().weight.tolist()
    with pytest.raises(InputError, match="already exists"):
        export_gguf(folder, file)
