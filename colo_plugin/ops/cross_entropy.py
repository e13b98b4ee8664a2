"""The head and the cross-entropy as one operation, a block of this rank's vocabulary at a time."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch

from colo_plugin.ops.compiled import Kernel
from colo_plugin.ops.embedding import first_row
from colo_plugin.ops.linear import LocalLinear, add_product
from colo_plugin.ops.loss_plan import LossPlan
from colo_plugin.ops.mappings import CopyToTPRegion
from colo_plugin.params.parameter import ManagedParam

Factor = torch.Tensor | None


class Scaling(NamedTuple):
    """What the model does to the head's output: `scale * x`, or with a cap, `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> Scaling:
        return Scaling(self.scale * factor) if self.cap is None else Scaling(self.scale, self.cap * factor)


def fused_cross_entropy(
    hidden: torch.Tensor, target: torch.Tensor, head: LocalLinear, scaling: Scaling, plan: LossPlan
) -> torch.Tensor:
    """Each row's loss, in float32."""
    param = head.param
    if param.storage is None:
        return hidden.float().sum(1) * param.context.note_absent(param.spec.name)
    if param.spec.split:
        hidden = CopyToTPRegion.apply(hidden, param.context)
    with torch.autocast(hidden.device.type, enabled=False):
        return _CrossEntropy.apply(hidden, param.anchor, head.read_bias(), target, param, scaling, plan)


def _logits(raw: torch.Tensor, scale: Factor, cap: Factor) -> torch.Tensor:
    logits = raw.float() if scale is None else raw.float() * scale
    return logits if cap is None else logits.tanh() * cap


def _locate(columns: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    is_inside = (columns >= 0) & (columns < width)
    return columns * is_inside, is_inside


def _score(raw: torch.Tensor, columns: torch.Tensor, scale: Factor, cap: Factor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's log-sum-exp, and its target's logit if that is in this block."""
    index, is_inside = _locate(columns, raw.shape[1])
    picked = torch.where(is_inside, _logits(raw.gather(1, index), scale, cap), 0)
    return _logits(raw, scale, cap).logsumexp(1), picked.squeeze(1)


def _slope(
    raw: torch.Tensor, columns: torch.Tensor, log_sum: torch.Tensor, grad: torch.Tensor, scale: Factor, cap: Factor
) -> torch.Tensor:
    """The gradient of `raw`, which may be overwritten."""
    logits = _logits(raw, scale, cap)
    if torch.compiler.is_compiling():  # a scatter would end the kernel
        slope = (logits - log_sum).exp() - (torch.arange(raw.shape[1], device=raw.device) == columns).float()
    else:
        slope = (logits.sub_(log_sum) if cap is None else logits - log_sum).exp_()
        index, is_inside = _locate(columns, raw.shape[1])
        slope.scatter_add_(1, index, -is_inside.float())
    slope *= grad if scale is None else grad * scale
    if cap is not None:
        slope *= cap - logits * logits / cap
    return slope.to(raw.dtype)


_SCORE = Kernel(_score, (0, 1), (0,))
_SLOPE = Kernel(_slope, (0, 1), (0,), (0,), (0,))


class _Kept:
    """One loss's logits, by block, until its backward uses them."""

    alive: ClassVar[weakref.WeakSet[_Kept]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.blocks: dict[int, torch.Tensor] = {}
        self.alive.add(self)

    @classmethod
    def count(cls) -> int:
        return sum(block.numel() for kept in cls.alive for block in kept.blocks.values())


def _blocks(num_rows: int, vocabulary: int, plan: LossPlan) -> list[slice]:
    width = plan.width(num_rows)
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _reserve(param: ManagedParam, hidden: torch.Tensor, plan: LossPlan, num_kept: int) -> None:
    """The memory follows the number of labels, so no earlier batch foretells it."""
    assert param.storage is not None
    vocabulary = param.local_shape[0]
    kept = num_kept * hidden.itemsize
    param.storage.reserve(plan.working_bytes(len(hidden), vocabulary, hidden.itemsize) + kept + 8 * hidden.numel())


def _raw_logits(hidden: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, block: slice) -> torch.Tensor:
    logits = hidden @ matrix[block].T
    return logits if bias is None else logits.add_(bias[block])


def _factors(scaling: Scaling, device: torch.device) -> list[Factor]:
    """As tensors, so that a temperature that changes compiles nothing anew."""
    values = (None if scaling.scale == 1 else scaling.scale, scaling.cap)
    return [None if value is None else torch.full((), value, dtype=torch.float32, device=device) for value in values]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        anchor: Any,
        bias: torch.Tensor | None,
        target: torch.Tensor,
        param: ManagedParam,
        scaling: Scaling,
        plan: LossPlan,
    ) -> torch.Tensor:
        matrix = param.local_as(hidden.dtype)
        columns = (target - first_row(target, param)).unsqueeze(1)
        room = max(plan.kept_elements - _Kept.count(), 0) if any(ctx.needs_input_grad) else 0
        _reserve(param, hidden, plan, min(room, len(hidden) * len(matrix)))
        ctx.params = [param]
        ctx.plan = plan
        ctx.factors = _factors(scaling, hidden.device)
        ctx.kept = _Kept()

        tp = param.context.tp
        totals = hidden.new_zeros(tp.size if param.spec.split else 1, 2, len(hidden), dtype=torch.float32)
        log_sum, picked = totals[tp.index if param.spec.split else 0]
        log_sum.fill_(-torch.inf)
        score = _SCORE if plan.is_compiled else _score
        for block in _blocks(len(hidden), len(matrix), plan):
            raw = _raw_logits(hidden, matrix, bias, block)
            block_sum, block_picked = score(raw, columns - block.start, *ctx.factors)
            torch.logaddexp(log_sum, block_sum, out=log_sum)
            picked += block_picked
            if len(hidden) * block.stop <= room:
                ctx.kept.blocks[block.start] = raw
            del raw
        if param.spec.split:
            tp.all_gather(totals.view(-1)).wait()
        log_sum = totals[:, 0].logsumexp(0)
        ctx.save_for_backward(hidden, bias, columns, log_sum.unsqueeze(1))
        return log_sum - totals[:, 1].sum(0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (param,) = ctx.params
        hidden, bias, columns, log_sum = ctx.saved_tensors
        learns = param.context.wants_weight_gradients() and ctx.needs_input_grad[1]
        matrix = param.local_as(hidden.dtype)
        _reserve(param, hidden, ctx.plan, num_kept=0)
        grad = grad.unsqueeze(1).contiguous()
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_bias = None if bias is None else torch.zeros_like(bias)
        slope_of = _SLOPE if ctx.plan.is_compiled else _slope

        def run_block(block: slice, buffer: torch.Tensor | None = None, is_garbage: bool = False) -> None:
            raw = ctx.kept.blocks.pop(block.start, None)
            raw = _raw_logits(hidden, matrix, bias, block) if raw is None else raw
            slope = slope_of(raw, columns - block.start, log_sum, grad, *ctx.factors)
            del raw
            add_product(grad_hidden, False, slope, matrix[block])
            if buffer is not None:
                add_product(buffer[block], is_garbage, slope.T, hidden)
            if grad_bias is not None:
                grad_bias[block] = slope.sum(0)

        # Postponing this weight gradient would mean keeping the logits, so it never waits.
        with param.gradient() if learns else nullcontext(()) as destination:
            for block in _blocks(len(hidden), len(matrix), ctx.plan):
                run_block(block, *destination)
        return grad_hidden.to(hidden.dtype), None, grad_bias, None, None, None, None
