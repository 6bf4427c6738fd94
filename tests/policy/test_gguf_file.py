import resource

import gguf
import pytest

import tiny
from ding_rlhf.errors import InputError, ResourceError
from ding_rlhf.policy.gguf_file import export_gguf


def test_a_model_is_exported_with_its_weights_but_never_over_a_file(tmp_path):
    model, file = tiny.lm("llama"), tmp_path / "new" / "model.gguf"
    folder = tiny.save(model, tmp_path / "model")
    export_gguf(folder, file)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    assert tensors["token_embd.weight"].tolist() == model.get_input_embeddings().weight.tolist()
    with pytest.raises(InputError, match="already exists"):
        export_gguf(folder, file)


@pytest.mark.parametrize("room", [0, 2**15], ids=["in the header", "in a tensor"])
def test_a_full_disk_is_the_machines_fault_and_a_bad_path_the_callers(room, tmp_path):
    folder = tiny.save(tiny.lm("llama", hidden_size=128, intermediate_size=512), tmp_path / "model")
    with pytest.raises(InputError, match=r"Cannot write .*config\.json/model\.gguf"):
        export_gguf(folder, f"{folder}/config.json/model.gguf")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ResourceError, match="no room"):
            export_gguf(folder, tmp_path / "new" / "model.gguf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any((tmp_path / "new").iterdir())
