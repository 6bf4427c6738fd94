"""Start-up checks of each tuned part against the stock model. Each returns why the part must not be used, or None."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ding_rlhf.distributed.hardware import has_flash_attention
from ding_rlhf.errors import describe
from ding_rlhf.model.backbone import Kernels, attention_calls, packed_states, padded_states
from ding_rlhf.model.kernels.attention import PackedAttention
from ding_rlhf.model.kernels.flash import VarlenAttention
from ding_rlhf.model.kernels.head import OutputHead
from ding_rlhf.model.kernels.packing import pack
from ding_rlhf.model.loading import context_length
from ding_rlhf.model.pairs import Pair

log = logging.getLogger(__name__)
_IDS = 64  # the probe's tokens come from the start of the vocabulary


def failure_reason(check: Callable[[], str | None]) -> str | None:
    """An unknown architecture may fail in any way, and then it simply takes the plain path."""
    try:
        return check()
    except NotImplementedError as error:
        return str(error) or describe(error)
    except Exception as error:
        return f"trying it raised {describe(error)}"


def differs(tuned: Tensor, stock: Tensor, dtype: torch.dtype, slack: float = 1.0) -> bool:
    """Whether the two differ by more than rounding in `dtype`, measured against how much `stock` varies by row."""
    tuned, stock = tuned.detach().float(), stock.detach().float()
    allowed = slack * (2e-4 if dtype == torch.float32 else 0.08) * (stock - stock.mean(0)).norm()
    return not (tuned - stock).norm() <= allowed + 4 * torch.finfo(dtype).eps * stock.norm()


def probe_pairs(model: Any) -> tuple[list[Pair], list[Pair]]:
    """Decoys, and the pairs to compare. The decoys hold tokens of their own, and one shares a prompt with a pair."""
    half = min(_IDS, model.config.get_text_config().vocab_size) // 2
    rng, longest = random.Random(0), max(context_length(model.config) // 2, 1)

    def tokens(count: int, offset: int = 0) -> list[int]:
        return [offset + rng.randrange(half) for _ in range(min(count, longest))]

    shared = tokens(7)
    decoys = [Pair(tokens(4, half), tokens(3, half)), Pair(shared, tokens(5, half))]
    return decoys, [Pair(shared, tokens(6)), Pair(tokens(2), tokens(9))]


def is_bidirectional(model: Any, outputs: Callable[[Tensor], Tensor]) -> bool:
    """Whether a later token changes earlier `outputs`, as it does in an encoder."""
    ids = torch.tensor([[1, 2, 3, 0], [1, 2, 0, 3]], device=model.device) % model.config.get_text_config().vocab_size
    with torch.no_grad():
        first, second = (outputs(row[None])[0, :2] for row in ids)
    return differs(first, second, model.dtype, slack=1.0 if model.dtype == torch.float32 else 0.25)


def why_not_packed(body: Any, lean_layers: bool = False) -> str | None:
    return failure_reason(
        lambda: _read_config(body) or _watch_attention(body) or _compare_states(body, Kernels(lean_layers))
    )


def choose_kernels(body: Any, role: str) -> Kernels | str:
    """The tuned parts that give the stock model's outputs and gradients, or why its rows cannot be packed at all."""
    if why_not_lean := why_not_packed(body, lean_layers=True):
        if why_not := why_not_packed(body):
            return why_not
        log.info("The %s keeps its stock layers, because with the lean ones %s.", role, why_not_lean)
    flash = has_flash_attention(body.device)
    if flash and (why_not := failure_reason(lambda: _compare_flash(body))):
        log.info("The %s cannot use flash attention, because %s.", role, why_not)
    return Kernels(lean_layers=not why_not_lean, flash=flash and not why_not)


def _compare_flash(body: Any) -> str | None:
    """On random inputs in each layer's shape, since the model is not yet in the precision that the kernel needs."""
    generator = torch.Generator().manual_seed(0)
    # Long enough for several of the kernel's tiles, with an answer that shares a prompt and one of a single token.
    row = pack([Pair([0] * 150, [0] * 140), Pair([0] * 150, [0] * 70), Pair([0] * 150, [0, 0]), Pair([1], [0] * 9)])
    for call in set(attention_calls(body)):
        sizes = (call.heads, call.key_width), (call.key_heads, call.key_width), (call.key_heads, call.value_width)
        *parts, direction = (
            torch.randn(len(row.ids), *size, generator=generator).to(body.device, torch.bfloat16)
            for size in (*sizes, (call.heads, call.value_width))
        )
        # A window longer than the row would show nothing.
        scoring = call.scoring._replace(scale=call.key_width**-0.5, window=call.scoring.window and 3)
        results = []
        for kind, dtype in ((VarlenAttention, torch.bfloat16), (PackedAttention, torch.float32)):
            with torch.enable_grad():
                query, key, value = leaves = [part.detach().to(dtype).requires_grad_() for part in parts]
                output = kind(row, body.device)(query, key, value, scoring)
                results.append([output, *torch.autograd.grad(output, leaves, direction.to(dtype))])
        for what, tuned, plain in zip(("outputs", *["gradients"] * 3), *results, strict=True):
            if differs(tuned, plain, torch.bfloat16, slack=0.1):
                return f"it gives other {what} than plain attention"
    return None


def _read_config(body: Any) -> str | None:
    config = body.config.get_text_config()
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(body, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in body.modules()):
        return "it mixes tokens by recurrence or convolution"
    if getattr(config, "attention_chunk_size", None):
        return "it attends in chunks"
    return None


def _watch_attention(body: Any) -> str | None:
    """A window is longer than any probe, so the one that each layer asks for is checked against the config."""
    config, limit = body.config.get_text_config(), context_length(body.config)
    seen = [call.scoring.window for call in attention_calls(body)]
    if len(seen) < config.num_hidden_layers:
        return "its attention cannot be replaced"
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(seen)
    wanted = [window if kind == "sliding_attention" else None for kind in kinds]
    if [min(size or limit, limit) for size in seen] != [min(size or limit, limit) for size in wanted]:
        return "its layers do not state their sliding windows"
    return None


def _compare_states(body: Any, kernels: Kernels) -> str | None:
    decoys, pairs = probe_pairs(body)
    skipped = sum(len(pair.answer) for pair in decoys)
    tuned, tuned_gradient = _with_gradient(body, lambda: packed_states(body, decoys + pairs, False, kernels)[skipped:])
    stock, stock_gradient = _with_gradient(body, lambda: _one_by_one(body, pairs))
    # Exact in any precision: a decoy's token can get a gradient only if it reached another answer.
    if tuned_gradient[~stock_gradient.any(1)].any():
        return "tokens leak between answers in a packed row"
    if body.dtype != torch.float32:
        # One token can be so sensitive that rounding alone moves its state by half, in the stock forward too.
        kept = (tuned - stock).float().norm(dim=1).argsort()[:-1]
        tuned, stock = tuned[kept], stock[kept]
    if differs(tuned, stock, body.dtype):
        return "a packed row gives other outputs than the stock forward"
    if differs(tuned_gradient, stock_gradient, body.dtype, slack=5):
        return "a packed row gives other gradients than the stock forward"
    return None


def _one_by_one(body: Any, pairs: Sequence[Pair]) -> Tensor:
    return torch.cat([padded_states(body, [pair]) for pair in pairs])


def _with_gradient(body: Any, run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """The states, and a gradient through every layer to each token's embedding. No weight's gradient is touched."""
    nudges: list[Tensor] = []

    def nudge(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not nudges:
            nudges.append(output.new_zeros(_IDS, output.shape[-1]).requires_grad_())
        return output + nudges[0][inputs[0]]

    with body.get_input_embeddings().register_forward_hook(nudge), torch.enable_grad():
        states = run()
        direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states)
        return states.detach(), torch.autograd.grad((states * direction).sum(), nudges)[0]


def why_not_chunked(model: Any, vocab_size: int) -> str | None:
    @torch.no_grad()
    def compare() -> str | None:
        if type(model.get_output_embeddings()) is not nn.Linear:
            return "its output layer is not a plain linear one"
        pair = probe_pairs(model)[1][0]
        inputs = {"input_ids": torch.tensor([[*pair.prompt, *pair.answer]], device=model.device), "use_cache": False}
        stock = model(**inputs).logits[0, :, :vocab_size].float()
        error = OutputHead.of(model, vocab_size).logits(model.base_model(**inputs)[0][0]) - stock
        allowed = (1e-5 if model.dtype == torch.float32 else 1e-2) * stock.norm()
        return None if error.norm() <= allowed else "it transforms its logits"

    return failure_reason(compare)
