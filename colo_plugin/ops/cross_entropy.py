"""The head and the cross-entropy as one operation, a block of this rank's vocabulary at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from colo_plugin.ops.embedding import local_ids
from colo_plugin.ops.linear import LocalLinear, add_product
from colo_plugin.ops.mappings import CopyToTPRegion
from colo_plugin.params.parameter import ManagedParam

Transform = Callable[[torch.Tensor], torch.Tensor]
BLOCK_ELEMENTS = 2**22
SMALLEST_BLOCK = 2048  # narrower matmuls waste a GPU
KEPT_ELEMENTS = 2**26


def keeps_logits(num_logits: int, offloads: bool) -> bool:
    """Otherwise backward computes them again. Under offloading, their room is better spent on weights."""
    return num_logits <= (KEPT_ELEMENTS // 8 if offloads else KEPT_ELEMENTS)


def fused_cross_entropy(
    hidden: torch.Tensor, target: torch.Tensor, head: LocalLinear, transforms: Sequence[Transform]
) -> torch.Tensor:
    """Each row's loss, in float32."""
    param = head.param
    if param.storage is None:
        return hidden.float().sum(1) * param.context.note_absent(param.spec.name)
    if param.spec.split:
        hidden = CopyToTPRegion.apply(hidden, param.context)
    with torch.autocast(hidden.device.type, enabled=False):
        return _CrossEntropy.apply(hidden, param.anchor, head.read_bias(), target, head, transforms)


def _blocks(num_rows: int, vocabulary: int) -> list[slice]:
    width = max(BLOCK_ELEMENTS // max(num_rows, 1), SMALLEST_BLOCK)
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _reserve(param: ManagedParam, hidden: torch.Tensor, keeps: bool) -> None:
    """The memory follows the number of labels, so no earlier batch foretells it."""
    assert param.storage is not None
    vocabulary = param.local_shape[0]
    width = _blocks(len(hidden), vocabulary)[0].stop
    param.storage.reserve(4 * (len(hidden) * (4 * width + keeps * vocabulary) + 2 * hidden.numel()))


def _raw_logits(hidden: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, block: slice) -> torch.Tensor:
    logits = hidden @ matrix[block].to(hidden.dtype).T
    return logits if bias is None else logits.add_(bias[block])


def _finish(logits: torch.Tensor, transforms: Sequence[Transform]) -> torch.Tensor:
    for transform in transforms:
        logits = transform(logits)
    return logits.float()


def _targets_in(block: slice, columns: torch.Tensor, is_here: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    is_inside = is_here & (columns >= block.start) & (columns < block.stop)
    return ((columns - block.start) * is_inside).unsqueeze(1), is_inside


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        anchor: Any,
        bias: torch.Tensor | None,
        target: torch.Tensor,
        head: LocalLinear,
        transforms: Sequence[Transform],
    ) -> torch.Tensor:
        param, tp = head.param, head.param.context.tp
        matrix, (columns, is_here) = param.local(), local_ids(target, param)
        assert param.storage is not None
        keeps = any(ctx.needs_input_grad) and keeps_logits(len(hidden) * len(matrix), param.storage.offloads)
        _reserve(param, hidden, keeps)
        totals = hidden.new_zeros(tp.size if param.spec.split else 1, 2, len(hidden), dtype=torch.float32)
        log_sum, picked = totals[tp.index if param.spec.split else 0]
        log_sum.fill_(-torch.inf)
        ctx.kept = {}
        for block in _blocks(len(hidden), len(matrix)):
            raw = _raw_logits(hidden, matrix, bias, block)
            logits, (index, is_inside) = _finish(raw, transforms), _targets_in(block, columns, is_here)
            torch.logaddexp(log_sum, logits.logsumexp(1), out=log_sum)
            picked += torch.where(is_inside, logits.gather(1, index).squeeze(1), 0)
            if keeps:
                ctx.kept[block.start] = raw
        if param.spec.split:
            tp.all_gather(totals.view(-1)).wait()
        log_sum = totals[:, 0].logsumexp(0)
        ctx.params = [param]
        ctx.transforms = transforms
        ctx.save_for_backward(hidden, bias, columns, is_here, log_sum)
        return log_sum - totals[:, 1].sum(0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (param,), (hidden, bias, columns, is_here, log_sum) = ctx.params, ctx.saved_tensors
        learns = param.context.wants_weight_gradients() and ctx.needs_input_grad[1]
        matrix, grad_hidden = param.local(), torch.zeros_like(hidden, dtype=torch.float32)
        _reserve(param, hidden, keeps=False)
        grad_bias = None if bias is None else torch.zeros_like(bias)

        def run_blocks(buffer: torch.Tensor | None = None, is_garbage: bool = False) -> None:
            for block in _blocks(len(hidden), len(matrix)):
                raw = ctx.kept.pop(block.start, None)
                raw = (_raw_logits(hidden, matrix, bias, block) if raw is None else raw).requires_grad_()
                with torch.enable_grad():
                    logits = _finish(raw, ctx.transforms)
                index, is_inside = _targets_in(block, columns, is_here)
                reused = None if ctx.transforms else logits.detach()  # a transform may have saved its result
                slope = torch.sub(logits, log_sum.unsqueeze(1), out=reused)
                slope.exp_().scatter_add_(1, index, -is_inside.unsqueeze(1).float())
                slope *= grad.unsqueeze(1)
                if logits is not raw:
                    (slope,) = torch.autograd.grad(logits, raw, slope)
                add_product(grad_hidden, False, slope, matrix[block].to(slope.dtype))
                if buffer is not None:
                    add_product(buffer[block], is_garbage, slope.T, hidden)
                if grad_bias is not None:
                    grad_bias[block] = slope.sum(0)

        # Postponing this weight gradient would mean keeping the logits, so it never waits.
        if learns:
            with param.gradient() as destination:
                run_blocks(*destination)
        else:
            run_blocks()
        return grad_hidden.to(hidden.dtype), None, grad_bias, None, None, None
