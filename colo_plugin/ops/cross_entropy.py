"""The head and the cross-entropy as one operation, a tile of rows and a block of the vocabulary at a time."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from itertools import product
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
        self.blocks: dict[tuple[int, int], torch.Tensor] = {}  # by the first row and column
        self.alive.add(self)

    @classmethod
    def count(cls) -> int:
        return sum(block.numel() for kept in cls.alive for block in kept.blocks.values())


def _tiles(num_rows: int, plan: LossPlan) -> list[slice]:
    """With no rows there is still one, which writes a gradient of zeros."""
    height = plan.height(num_rows)
    return [slice(start, start + height) for start in range(0, max(num_rows, 1), height)]


def _blocks(num_rows: int, vocabulary: int, plan: LossPlan) -> list[slice]:
    width = plan.width(num_rows)
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _reserve(param: ManagedParam, hidden: torch.Tensor, plan: LossPlan, num_kept: int) -> None:
    """The memory follows the number of labels, so no earlier batch foretells it."""
    assert param.storage is not None
    vocabulary = param.local_shape[0]
    kept = num_kept * hidden.itemsize
    gradient = 4 * hidden.shape[1] * (len(hidden) + plan.height(len(hidden)))
    param.storage.reserve(plan.working_bytes(len(hidden), vocabulary, hidden.itemsize) + kept + gradient)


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
        for tile, block in product(_tiles(len(hidden), plan), _blocks(len(hidden), len(matrix), plan)):
            raw = _raw_logits(hidden[tile], matrix, bias, block)
            block_sum, block_picked = score(raw, columns[tile] - block.start, *ctx.factors)
            torch.logaddexp(log_sum[tile], block_sum, out=log_sum[tile])
            picked[tile].add_(block_picked)
            room -= raw.numel()
            if room >= 0:
                ctx.kept.blocks[tile.start, block.start] = raw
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
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        slope_of = _SLOPE if ctx.plan.is_compiled else _slope

        def run_tile(tile: slice, buffer: torch.Tensor | None = None, is_garbage: bool = False) -> torch.Tensor:
            rows = hidden[tile]
            grad_rows = torch.zeros_like(rows, dtype=torch.float32)
            for block in _blocks(len(hidden), len(matrix), ctx.plan):
                raw = ctx.kept.blocks.pop((tile.start, block.start), None)
                raw = _raw_logits(rows, matrix, bias, block) if raw is None else raw
                slope = slope_of(raw, columns[tile] - block.start, log_sum[tile], grad[tile], *ctx.factors)
                del raw
                add_product(grad_rows, False, slope, matrix[block])
                if buffer is not None:
                    add_product(buffer[block], is_garbage and not tile.start, slope.T, rows)
                if grad_bias is not None:
                    grad_bias[block] += slope.sum(0)
                del slope
            return grad_rows

        tiles = _tiles(len(hidden), ctx.plan)
        # Postponing this weight gradient would mean keeping the logits, so it never waits.
        with param.gradient() if learns else nullcontext(()) as destination:
            if len(tiles) == 1:
                grad_hidden = run_tile(tiles[0], *destination).to(hidden.dtype)
            else:
                grad_hidden = torch.empty_like(hidden)
                for tile in tiles:
                    grad_hidden[tile] = run_tile(tile, *destination)
        return grad_hidden, None, grad_bias, None, None, None, None
