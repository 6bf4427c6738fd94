"""The output layer, a chunk of tokens at a time, so that no tokens-by-vocabulary tensor ever exists."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_rlhf.distributed.gradients import gradient_total
from ding_rlhf.distributed.hardware import tuning
from ding_rlhf.model.kernels import spare
from ding_rlhf.model.kernels.matmul import add_product, product
from ding_rlhf.model.sampling_masks import SamplingMasks

# The log-probs and entropies of some tokens, and which tokens those are, give their summed loss.
TokenLoss = Callable[[Tensor, Tensor, slice], Tensor]
# The same arguments give the gradients of the log-probs and, if they have any, of the entropies.
_Upstream = Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor | None]]


class TokenScores(NamedTuple):
    log_probs: Tensor  # [tokens], fp32
    entropy: Tensor  # [tokens], fp32; zeros unless asked for
    loss: Tensor | None = None  # given a token loss; then only this carries a gradient
    masked_log_probs: Tensor | None = None  # [tokens], fp32; given sampling masks, the log-probs under those


class _Swept(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    masked_log_probs: Tensor  # zeros without sampling masks
    gradients: _Gradients


def score_logits(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    token_loss: TokenLoss | None = None,
    masks: SamplingMasks | None = None,
) -> TokenScores:
    """The plain twin of `OutputHead.score`."""
    every = (logits.float() / temperature).log_softmax(-1)
    log_probs = every.gather(1, targets[:, None])[:, 0]
    entropy = -(every.exp() * every.clamp(min=-1e30)).sum(-1)
    loss = token_loss(log_probs, entropy, slice(None)) if token_loss else None
    if masks is None:
        return TokenScores(log_probs, entropy, loss)
    drawn_from, _ = masks.apply(logits.float() / temperature, slice(None))
    return TokenScores(log_probs, entropy, loss, drawn_from.log_softmax(-1).gather(1, targets[:, None])[:, 0])


@dataclass(frozen=True)
class OutputHead:
    weight: Tensor  # [rows, width]
    bias: Tensor | None
    vocab_size: int  # rows past it are padding that the tokenizer cannot write
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any, vocab_size: int) -> OutputHead:
        layer, config = model.get_output_embeddings(), model.config.get_text_config()

        def setting(*names: str) -> Any:
            return next((value for name in names if (value := getattr(config, name, None))), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(layer.weight, layer.bias, vocab_size, scale, setting("final_logit_softcapping", "logits_soft_cap"))

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] in fp32. No gradient."""
        raw, centre = self._product(hidden.to(self.weight.dtype))
        return self._finish(raw if centre is None else raw.float().add_(centre))

    def _product(self, hidden: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`hidden` times the weight, and what was subtracted from each row of that."""
        weight = self.weight[: self.vocab_size]
        if weight.dtype == torch.float32 or self.softcap:
            return product(hidden, weight.T, out=out), None
        # GPT-2's logits lie near -100, where bf16 steps by 0.5. The product centres them before it rounds.
        typical = weight[:: max(len(weight) // 64, 1)].float().mean(0)
        centre = (hidden.float() @ typical).to(weight.dtype)[:, None]
        return product(hidden, weight.T, -centre, out=out), centre

    def _finish(self, raw: Tensor) -> Tensor:
        logits = raw.float()
        if self.bias is not None:
            logits += self.bias[: self.vocab_size]
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def score(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float = 1.0,
        entropy: bool = False,
        token_loss: TokenLoss | None = None,
        masks: SamplingMasks | None = None,
    ) -> TokenScores:
        """With `token_loss`, a chunk's gradient is taken while its logits are at hand; else backward remakes them."""
        inputs = hidden.to(self.weight.dtype), self.weight, self.bias
        if token_loss is not None and masks is None and torch.is_grad_enabled():
            return TokenScores(*_LossInOnePass.apply(*inputs, self, targets, temperature, token_loss))
        options = temperature, entropy or bool(token_loss), masks
        log_probs, entropies, masked = _RemadeInBackward.apply(*inputs, self, targets, *options)
        loss = token_loss(log_probs, entropies, slice(None)) if token_loss else None
        return TokenScores(log_probs, entropies, loss, None if masks is None else masked)

    def sweep(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        entropy: bool,
        upstream: _Upstream | None = None,
        needs: tuple[bool, ...] = (False, False, False),
        masks: SamplingMasks | None = None,
        of_masked: Tensor | None = None,
    ) -> _Swept:
        """Log-probs, entropies, and the gradients of hidden, weight and bias that `needs` asks for.

        With `masks` it gives the log-probs under those too, and `of_masked` is the loss's gradient for them.
        """
        count, vocab, sizes = len(hidden), self.vocab_size, tuning(hidden.device)
        log_probs, entropies, masked = (hidden.new_zeros(count, dtype=torch.float32) for _ in range(3))
        chunks = _slices(0, count, sizes.head_elements // vocab)
        buffer, gradients = spare.take(chunks[0].stop, vocab, hidden), _Gradients(self, hidden, needs)
        for chunk in chunks:
            gradients.settle()
            raw, centre = self._product(hidden[chunk], out=buffer[: chunk.stop - chunk.start])
            for part in _slices(chunk.start, chunk.stop, sizes.softmax_elements // vocab):
                within = slice(part.start - chunk.start, part.stop - chunk.start)
                rows, chosen = raw[within], targets[part, None]
                logits = self._finish(rows)
                if masks is not None:
                    # A repetition penalty depends on a logit's sign, so the centre must be put back.
                    uncentred = logits if centre is None else logits + self.scale * centre[within].float()
                    drawn_from, factors = masks.apply(uncentred / temperature, part)
                    drawn_from = drawn_from.log_softmax(-1)
                    masked[part] = drawn_from.gather(1, chosen)[:, 0]
                every = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
                log_probs[part] = every.gather(1, chosen)[:, 0]
                if not entropy and upstream is None:
                    continue
                # The logits are spent, unless a cap's slope is still to be read from them.
                probs = torch.exp(every, out=None if self.softcap else logits)
                weighted = every.mul_(probs)
                entropies[part] = -weighted.sum(-1)
                if upstream is not None:
                    of_log_prob, of_entropy = upstream(log_probs[part], entropies[part], part)
                    factor = self.scale / temperature
                    pull = of_log_prob if of_entropy is None else of_log_prob + of_entropy * entropies[part]
                    gradient = probs.mul_(-factor * pull[:, None])
                    gradient.scatter_add_(1, chosen, factor * of_log_prob[:, None])
                    if of_entropy is not None:
                        gradient.addcmul_(weighted, of_entropy[:, None], value=-factor)
                    if of_masked is not None:
                        slope = drawn_from.exp_().neg_().scatter_add_(1, chosen, torch.ones_like(masked[part, None]))
                        slope = slope if factors is None else slope.mul_(factors)
                        gradient.addcmul_(slope, of_masked[part, None], value=factor)
                    if self.softcap:
                        gradient *= 1 - (logits / self.softcap).square()
                    rows.copy_(gradient)  # the buffer now holds the logits' gradient in their place
            gradients.add(raw, chunk)
        if not needs[1]:
            spare.give_back(buffer)
        return _Swept(log_probs, entropies, masked, gradients)


class _Gradients:
    """Summed over chunks. The weight's share of the latest chunk waits, so that it can go straight to its total."""

    def __init__(self, head: OutputHead, hidden: Tensor, needs: tuple[bool, ...]) -> None:
        self._head, self._hidden, self._needs_weight = head, hidden, needs[1]
        self._of_hidden = torch.empty_like(hidden) if needs[0] else None
        self._of_weight: Tensor | None = None
        self._of_bias = hidden.new_zeros(len(head.weight), dtype=torch.float32) if needs[2] else None
        self._shape = head.weight.shape  # ZeRO-3 may have emptied the weight by the time of backward
        self._waiting: tuple[Tensor, Tensor] | None = None

    def add(self, of_logits: Tensor, chunk: slice) -> None:
        if self._of_hidden is not None:
            product(of_logits, self._head.weight[: self._head.vocab_size], out=self._of_hidden[chunk])
        if self._of_bias is not None:
            self._of_bias[: self._head.vocab_size] += of_logits.sum(0)
        if self._needs_weight:
            self._waiting = of_logits, self._hidden[chunk]

    def settle(self) -> None:
        """Free the buffer for another chunk."""
        if self._waiting is not None:
            if self._of_weight is None:
                self._of_weight = self._hidden.new_zeros(self._shape)
            add_product(self._of_weight[: self._head.vocab_size], self._waiting[0].T, self._waiting[1])

    def finish(self, factor: Tensor | float, total: Tensor | None) -> list[Tensor | None]:
        """The three, times `factor`. The weight's is added to `total` instead, if there is one."""
        of_bias = None if self._of_bias is None else self._of_bias.to(self._hidden.dtype)
        parts = [None if part is None else part.mul_(factor) for part in (self._of_hidden, self._of_weight, of_bias)]
        if self._waiting is not None:
            of_logits, hidden = self._waiting
            if total is None:
                total = parts[1] = hidden.new_zeros(self._shape) if parts[1] is None else parts[1]
            add_product(total[: self._head.vocab_size], of_logits.T, hidden * factor)
            spare.give_back(of_logits)
        return parts


def _slices(start: int, stop: int, most: int) -> list[slice]:
    """Equal parts of at most `most`."""
    parts = -(-(stop - start) // max(most, 1))
    size = -(-(stop - start) // parts)
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


class _RemadeInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        ctx.head, targets, ctx.temperature, ctx.entropy, ctx.masks = rest
        ctx.save_for_backward(hidden, weight, bias, targets)
        swept = ctx.head.sweep(hidden, targets, ctx.temperature, ctx.entropy, masks=ctx.masks)
        return swept.log_probs, swept.entropy, swept.masked_log_probs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors

        def given(log_probs: Tensor, entropy: Tensor, part: slice) -> tuple[Tensor, Tensor | None]:
            return upstream[0][part], upstream[1][part] if ctx.entropy else None

        head = dataclasses.replace(ctx.head, weight=weight, bias=bias)
        of_masked = None if ctx.masks is None else upstream[2]
        swept = head.sweep(hidden, targets, ctx.temperature, False, given, ctx.needs_input_grad, ctx.masks, of_masked)
        return *swept.gradients.finish(1.0, gradient_total(ctx.head.weight)), None, None, None, None, None


class _LossInOnePass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        head, targets, temperature, token_loss = rest
        ctx.weight = weight
        total = hidden.new_zeros((), dtype=torch.float32)

        def from_loss(log_probs: Tensor, entropy: Tensor, part: slice) -> tuple[Tensor, Tensor | None]:
            with torch.enable_grad():
                leaves = [log_probs.clone().requires_grad_(), entropy.clone().requires_grad_()]
                loss = token_loss(*leaves, part)
                gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
            total.add_(loss.detach())
            return torch.zeros_like(log_probs) if gradients[0] is None else gradients[0], gradients[1]

        log_probs, entropy, _, ctx.gradients = head.sweep(
            hidden, targets, temperature, True, from_loss, ctx.needs_input_grad
        )
        ctx.mark_non_differentiable(log_probs, entropy)
        return log_probs, entropy, total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *gradients.finish(upstream[2], gradient_total(ctx.weight)), None, None, None, None
