"""Hugging Face configs, tokenizers and weights, with every failure turned into a message that names the model."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.utils import cached_file
from transformers.utils import logging as hf_logging

from ding_rlhf.atomic_files import report_full_disk
from ding_rlhf.distributed import Sharding
from ding_rlhf.errors import InputError, ResourceError, RunError, describe
from ding_rlhf.model.lora import adapter_folder, base_of

UNLIMITED = 2**31  # the context of a model that has no positions

log = logging.getLogger(__name__)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without transformers' progress bars and load reports: we check what those would warn of."""
    verbosity, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if bars:
            hf_logging.enable_progress_bar()


class ModelSource:
    """A hub id, a model's folder, or a LoRA adapter's, which stands for its base. Making one reads no weights."""

    def __init__(self, name: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        self.name = os.path.expanduser(os.fspath(name))
        self._trust = {"trust_remote_code": trust_remote_code}
        self.adapter = adapter_folder(self.name)
        self._tokenizer_from = self.name
        if self.adapter is not None:
            self.name = base_of(self.adapter)
            if not (self.adapter / "tokenizer_config.json").exists():
                self._tokenizer_from = self.name
        path = Path(self.name)
        if path.exists() and not (path / "config.json").exists():
            hint = f" Did you mean '{path / 'model'}'?" if (path / "model" / "config.json").exists() else ""
            raise InputError(f"'{self.name}' is not a model folder: it holds no config.json.{hint}")
        if not path.exists() and (self.name.startswith((".", "/")) or self.name.count("/") > 1):
            raise InputError(f"The model folder '{self.name}' does not exist.")
        with self._reading("config"):
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self._trust)

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            with quiet_transformers(), report_full_disk(Path(self.name)):
                yield
        except (RunError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the hub client, the parsers and a model's own code raise many unrelated types
            if "trust_remote_code" in str(error):
                raise InputError(f"'{self.name}' brings code of its own. Set trust_remote_code to run it.") from error
            kind = ResourceError if _may_pass(error) else InputError
            raise kind(f"Cannot load the {what} of the model '{self.name}' ({describe(error)}).") from error

    def tokenizer(self) -> Any:
        with self._reading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._tokenizer_from, **self._trust)
        # With no files to read, transformers makes a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"The model '{self.name}' has no tokenizer files. Save the tokenizer beside it.")
        return tokenizer

    def skeleton(self, auto_class: Any) -> Any:
        """The model without weights."""
        with self._reading("architecture"), torch.device("meta"):
            return auto_class.from_config(type(self.config).from_dict(self.config.to_dict()), **self._trust)

    def load(self, auto_class: Any, dtype: torch.dtype | None, device: torch.device, new_head: bool = False) -> Any:
        """`dtype` None is the checkpoint's own. On a CPU the weights then stay mapped from the file, not copied."""
        # Only the eager kernel applies a soft cap to attention scores.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        options: dict[str, Any] = {"attn_implementation": "eager"} if capped else {}
        if new_head:
            options |= {"num_labels": 1, "problem_type": None, "ignore_mismatched_sizes": True}
        if device.type != "cpu":
            options["device_map"] = {"": device}
        with self._reading("weights"):
            model, report = auto_class.from_pretrained(
                self.name, dtype=dtype or "auto", output_loading_info=True, **options, **self._trust
            )
        missing = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
        if new_head:
            model.new_weights = [
                n for n in missing if not n.startswith(f"{model.base_model_prefix}.") or ".pooler." in n
            ]
        unused = ("pooler.",) if auto_class is transformers.AutoModel else tuple(getattr(model, "new_weights", ()))
        if missing := [name for name in missing if not name.startswith(unused)]:
            raise InputError(
                f"The model '{self.name}' holds no weights for {', '.join(missing[:3])}"
                f"{' and more' if len(missing) > 3 else ''}, so they would be random."
            )
        return model

    def check_weight_files(self) -> None:
        """Refuse a folder whose weights are partly missing or cut short. It reads only headers, and downloads nothing.

        A folder with no weights at all is left for `load` to refuse: a dry run can plan from its config alone.
        """
        folder = Path(self.name)
        if not folder.is_dir() or getattr(self.config, "transformers_weights", None):
            return
        names = (
            "model.safetensors",
            "model.safetensors.index.json",
            "pytorch_model.bin",
            "pytorch_model.bin.index.json",
        )
        first = next((name for name in names if (folder / name).is_file()), None)  # in transformers' order
        if first is None:
            log.warning("'%s' holds a config but no weights, which a run needs.", self.name)
            return
        with self._reading("weights"):
            files = [first]
            if first.endswith(".json"):
                files = sorted(set(json.loads((folder / first).read_bytes())["weight_map"].values()))
            for file in files:
                if not (folder / file).is_file():
                    raise InputError(f"The model '{self.name}' lacks {file}, which holds a part of its weights.")
                if file.endswith(".safetensors"):
                    _tensor_names(str(folder / file))

    def tensor_files(self) -> dict[str, str]:
        """The file that holds each saved tensor."""
        if self.adapter is not None:
            raise InputError(f"{self.adapter} is an adapter. A critic or reward model must be a merged model.")
        with self._reading("weights"):
            for file in ("model.safetensors", "pytorch_model.bin"):
                if index := self._file(f"{file}.index.json"):
                    return dict(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"])
                if path := self._file(file):
                    return dict.fromkeys(_tensor_names(path), file)
        raise InputError(f"The model '{self.name}' has no weights: no model.safetensors or pytorch_model.bin.")

    def tensor(self, name: str) -> Tensor:
        file = self.tensor_files()[name]
        with self._reading("weights"):
            path = cached_file(self.name, file)
            if file.endswith(".safetensors"):
                with safe_open(path, "pt") as tensors:
                    return tensors.get_tensor(name)
            return torch.load(str(path), "cpu", weights_only=True)[name]

    def _file(self, name: str) -> str | None:
        return cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )


def _may_pass(error: Exception) -> bool:
    """Whether loading failed for want of memory or of the hub. transformers says so only in its message."""
    if "can't allocate memory" in str(error):
        return True
    return "couldn't connect" in str(error) and not huggingface_hub.is_offline_mode()


def _tensor_names(path: str) -> list[str]:
    if path.endswith(".safetensors"):
        with safe_open(path, "pt") as tensors:
            return list(tensors.keys())
    return list(torch.load(path, "meta", weights_only=True))


def loading_dtype(compute: torch.dtype, sharding: Sharding, frozen: bool) -> torch.dtype | None:
    """Of a model to train: fp32, unless it is sharded or `frozen` under adapters, and so need never be whole in it."""
    sharding.check_installed()
    return None if (frozen or sharding.zero_stage) and compute != torch.float32 else torch.float32


def context_length(config: Any) -> int:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length it changes the rotation of every token, so an answer would depend on its neighbours.
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), UNLIMITED)


def stop_ids_of(generation_config: Any, tokenizer: Any) -> list[int]:
    """The tokenizer's end token and the generation config's, of which there may be several."""
    listed = getattr(generation_config, "eos_token_id", None)
    ids = [*(listed if isinstance(listed, list | tuple) else [listed]), tokenizer.eos_token_id]
    return list(dict.fromkeys(token for token in ids if token is not None))


def prepare_model(model: Any) -> Any:
    """Turn dropout off for good, and run GPT-2's eight-step GELU as the one op that it equals."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU(approximate="tanh"))
    if getattr(model.config, "rescale_every", 0):
        model.config.rescale_every = 0  # in evaluation mode RWKV would divide its weights in place, and we save those
    return model.eval()
