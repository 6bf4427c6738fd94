"""Exporting a model as a GGUF file for llama.cpp."""

from ding_rlhf.generation.sync.gguf_writer import export_gguf

__all__ = ["export_gguf"]
