"""The all-to-all of rows among the expert-parallel ranks, with its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colo_plugin.comm.group import Group, Pending


@dataclass(frozen=True)
class Exchange:
    """Sends each rank its range of rows of some tensors. Their gradients go back the same way."""

    group: Group
    send_sizes: Sequence[int]
    receive_sizes: Sequence[int]
    before_forward: Callable[[], None] | None
    before_backward: Callable[[], None]

    def __call__(self, anchor: torch.Tensor | None, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """With `anchor`, this rank joins the backward exchange even if its own tensors need no gradient."""
        # Recomputation stops at the last tensor that a layer saved. The function saves one before the rows travel, so
        # all ranks get as far as this, whatever their experts saved, and only go on if later code needs the result.
        outputs = _AllToAll.apply(anchor, self, *tensors)
        if self.before_forward:
            self.before_forward()
        self.start([each.detach() for each in outputs], tensors, self.receive_sizes, self.send_sizes).wait()
        return outputs

    def start(
        self,
        outputs: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
    ) -> Pending:
        pending = Pending(self.group, "an all-to-all")
        for output, x in zip(outputs, inputs, strict=True):
            pending.join(self.group.all_to_all(output, x.detach().contiguous(), output_sizes, input_sizes))
        return pending


def _buffers(like: Sequence[torch.Tensor], sizes: Sequence[int]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.new_empty(sum(sizes), *tensor.shape[1:]) for tensor in like)


class _AllToAll(torch.autograd.Function):
    """Puts an exchange in the graph. The caller fills the outputs."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor | None, exchange: Exchange, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.exchange = exchange
        ctx.save_for_backward(tensors[0].new_empty(0))
        return _buffers(tensors, exchange.receive_sizes)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        exchange: Exchange = ctx.exchange
        outputs = _buffers(grads, exchange.send_sizes)
        exchange.before_backward()
        pending = exchange.start(outputs, grads, exchange.send_sizes, exchange.receive_sizes)
        _ = ctx.saved_tensors  # if the layer has yet to be recomputed, all ranks do that now, while the rows travel
        pending.wait()
        return None, None, *outputs
