"""Everything that depends on the kind of device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ding_rlhf.distributed.group import join
from ding_rlhf.errors import InputError, suggestion

Precision = Literal["auto", "fp32", "bf16"]
ProductKernel = Literal["stock", "strips", "turned", "onednn", "widened"]


@dataclass(frozen=True)
class Tuning:
    token_budget: int  # tokens in a micro-batch, unless free memory decides
    head_elements: int  # logits made by one matrix product
    softmax_elements: int  # logits normalised at a time; on a CPU they should fit the cache
    decode_rows: int  # answers decoded together
    decode_burst: int  # tokens decoded before the host looks at them
    timed_product: int  # the side of a square product that reaches the device's full rate


_CPU = Tuning(1536, head_elements=2**26, softmax_elements=2**20, decode_rows=256, decode_burst=1, timed_product=768)
_GPU = Tuning(8192, head_elements=2**28, softmax_elements=2**26, decode_rows=1024, decode_burst=8, timed_product=4096)


def tuning(device: torch.device) -> Tuning:
    return _CPU if device.type == "cpu" else _GPU


def default_device() -> torch.device:
    join()  # gives each rank its own GPU
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where the hardware multiplies in it: emulated, it is many times slower than fp32."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    if precision == "auto":
        return torch.bfloat16 if _has_bf16(device) else torch.float32
    if precision not in dtypes:
        raise InputError(f"Unknown precision '{precision}'. {suggestion(precision, ['auto', *dtypes])}")
    return dtypes[precision]


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def cast_parameters(module: nn.Module, dtype: torch.dtype, copy: bool = False) -> None:
    """Unlike `module.to`, this leaves buffers alone: rotary frequencies in bf16 would misplace late tokens."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype if parameter.is_floating_point() else parameter.dtype, copy=copy)


def cache_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A CPU multiplies the small matrices of a decode step twice as fast in fp32."""
    return torch.float32 if device.type == "cpu" else dtype


def free_bytes(device: torch.device) -> int | None:
    """None on a CPU, whose memory is shared with other programs, and whose runs must repeat bit for bit."""
    if device.type != "cuda":
        return None
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


def cache_bytes(device: torch.device) -> int:
    """How much the sampler may spend on keys and values."""
    free = free_bytes(device)
    return 2**30 if free is None else free // 2


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def prefers_plain_attention(query: Tensor, keys: int) -> bool:
    """On short bf16 blocks, two products and a softmax beat the CPU's fused kernel about threefold."""
    return query.device.type == "cpu" and query.dtype == torch.bfloat16 and keys <= 512


@functools.cache
def product_kernel(device: torch.device, dtype: torch.dtype) -> ProductKernel:
    """Chosen by the processor's kind and never by timing, so that a resumed run rounds as the first one did."""
    if device.type != "cpu":
        return "stock"
    capabilities = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16 and capabilities.get("avx2") and not _has_bf16(device):
        return "widened"
    if dtype != torch.float32 or not torch.backends.mkl.is_available():
        return "stock"
    if "AMD" in capabilities.get("cpu_name", ""):  # MKL leaves AVX-512 unused there
        return "onednn" if capabilities.get("avx512_f") and torch.backends.mkldnn.is_available() else "strips"
    return "turned" if capabilities.get("avx512_f") else "stock"


def has_flash_attention(device: torch.device) -> bool:
    return device.type == "cuda" and _has_bf16(device)


def has_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def capture_graph(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`step` as one CUDA graph, or as it is on a CPU. Its inputs must stay in place; each call overwrites its result.

    `step` is run here, so running it twice must do what running it once does.
    """
    if device.type != "cuda":
        return step
    side, mode = _side_stream(device), torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream(device))
    # A wait for the host must show itself now: inside a capture, it would leave the stream unusable.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL has threads of its own
        result = step()
    return _Replay(graph, result, step)


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    result: Tensor
    step: Callable[[], Tensor]  # never called again, but it keeps alive the tensors that the graph reads

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result
