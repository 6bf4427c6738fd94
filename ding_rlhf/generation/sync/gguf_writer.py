"""A model as a GGUF file for llama.cpp, which then takes and gives token ids but no text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.errors import InputError
from ding_rlhf.extras import require_extra
from ding_rlhf.generation.servers.vocabulary import Vocabulary
from ding_rlhf.model.loading import ModelSource

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
_TABLES = ("token_embd.weight", "output.weight")  # with a row for each token


def check_convertible(config: Any) -> None:
    require_extra("gguf", "Giving weights to llama.cpp")
    if (kind := config.model_type) not in _ARCHITECTURES:
        raise InputError(
            f"A {kind} model cannot be written as GGUF. These can: {', '.join(_ARCHITECTURES)}. Use vLLM or SGLang."
        )
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    activation = config.activation_function if kind == "gpt2" else config.hidden_act
    unusual = {
        f"{rope} RoPE": rope != "default" and (_ARCHITECTURES[kind] != "llama" or rope not in ("llama3", "linear")),
        "a sliding window": window < config.max_position_embeddings,
        f"the activation {activation}": activation not in ("silu", "gelu_new", "gelu_pytorch_tanh")
        or (activation == "silu") == (kind == "gpt2"),
        "attention_bias": kind == "qwen3" and config.attention_bias,
        "unusual attention scales": kind == "gpt2"
        and (config.scale_attn_by_inverse_layer_idx or not config.scale_attn_weights),
    }
    if found := [name for name, is_there in unusual.items() if is_there]:
        raise InputError(f"A {kind} model with {found[0]} cannot be written as GGUF. Use vLLM or SGLang.")


def export_gguf(model: str | os.PathLike[str], file: str | os.PathLike[str]) -> None:
    """Write a hub id or folder for `llama-server -m`, to be sampled by `ServerSampler`."""
    source, path = ModelSource(model), Path(file).expanduser()
    check_convertible(source.config)
    if source.adapter is not None:
        raise InputError(f"{source.adapter} is an adapter. Give the merged model.")
    if path.exists():
        raise InputError(f"{path} already exists. Give a new file.")
    loaded = source.load(AutoModelForCausalLM, None, torch.device("cpu"))
    weights = {name: weight.detach() for name, weight in loaded.named_parameters()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_gguf(source.config, weights, Vocabulary.of(source, ChatFormat(source.tokenizer())), path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_gguf(config: Any, weights: Mapping[str, Tensor], vocabulary: Vocabulary, path: Path) -> None:
    """`weights` has a tied weight once. Matrices are kept in fp32 if they are so, and else in fp16."""
    import gguf

    draft = path.with_name(f"{path.name}.partial")
    writer = gguf.GGUFWriter(draft, _ARCHITECTURES[config.model_type])
    try:
        _add_shape(writer, config)
        _add_vocabulary(writer, vocabulary)
        for name, weight in _tensors(config, weights):
            is_half = weight.ndim > 1 and weight.dtype != torch.float32 and name != "position_embd.weight"
            weight = weight[: vocabulary.size] if name in _TABLES else weight
            writer.add_tensor(name, weight.to(torch.float16 if is_half else torch.float32).contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        draft.replace(path)
    finally:
        writer.close()
        draft.unlink(missing_ok=True)


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_shape(writer: Any, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))


def _add_vocabulary(writer: Any, vocabulary: Vocabulary) -> None:
    """With tags for texts, any tokenizer will do, and no token ends inside a character or passes for an end token."""
    end = vocabulary.stop_ids[0] if vocabulary.stop_ids else vocabulary.size - 1
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(vocabulary.tags(range(vocabulary.size)))
    writer.add_token_merges(["a b"])  # there must be one
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)


def _tensors(config: Any, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    import gguf

    architecture, width = _ARCHITECTURES[config.model_type], _head_width(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in weights.items():
        if architecture == "gpt2" and ".c_" in name and weight.ndim == 2:
            weight = weight.T
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
            weight = weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        candidates = (names.get_name(each, (".weight", ".bias")) for each in (name, name.removeprefix("transformer.")))
        if (theirs := next(filter(None, candidates), None)) is None:
            raise InputError(f"GGUF has no place for the weight {name}.")
        yield theirs, weight
    if architecture == "llama" and (rope := config.rope_parameters["rope_type"]) != "default":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", plain / ROPE_INIT_FUNCTIONS[rope](config)[0]
