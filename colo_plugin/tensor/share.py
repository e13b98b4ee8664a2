"""Which elements of a parameter, its gradient or its optimizer state this rank holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NoReturn

import torch

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.tensor.layout import TensorLayout, cut_block, paste_block
from colo_plugin.tensor.transfer import borrowed_boxes, drop_borrowed


@dataclass(frozen=True, eq=False)
class Share:
    """Elements `start` to `stop` of the flattened block that `layout` gives this rank.

    Whether an operation communicates never depends on `start` and `stop`, which differ from rank to rank.
    """

    name: str
    layout: TensorLayout
    start: int
    stop: int
    pp_stages: tuple[int, ...]  # empty without a pipeline
    slicing: Hashable  # equal for tensors that ZeRO cuts alike; `None` if it does not cut this one
    is_owner: bool  # of the group's ranks that hold these elements, exactly one is
    group: Group  # together they hold the whole
    device: torch.device  # where the group's collectives run
    can_communicate: Callable[[], bool]  # not inside a pipeline's schedule

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.layout.local_shape(world_rank())

    @property
    def is_block(self) -> bool:
        return self.slicing is None and self.stop - self.start == math.prod(self.block_shape)

    @property
    def is_whole(self) -> bool:
        return self.is_block and self.layout.is_whole

    @property
    def is_read_alone(self) -> bool:
        """Otherwise a rank that holds the whole must join in too, since the other stages do not hold it."""
        return self.is_whole and (self.group.size == 1 or not self.can_communicate())

    def covers(self, other: Share) -> bool:
        """Whether on every rank, this share has all the elements of the other."""
        is_alike = self.layout == other.layout and self.pp_stages == other.pp_stages
        return is_alike and self.slicing in (None, other.slicing)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a whole value, or of one that broadcasts to it."""
        whole = whole.expand(self.layout.shape)
        if self.start == self.stop:
            return whole.new_empty(0)
        return cut_block(whole, self.layout.block(world_rank())).reshape(-1)[self.start : self.stop]

    def in_block(self, values: torch.Tensor) -> torch.Tensor:
        """A new block, with zeros for other ranks' elements."""
        block = values.new_zeros(self.block_shape)
        block.view(-1)[self.start : self.stop] = values
        return block

    def in_whole(self, values: torch.Tensor) -> torch.Tensor:
        """The same for the whole tensor."""
        return spread_block(self.in_block(values), self.layout)

    def owned(self, values: torch.Tensor) -> torch.Tensor:
        """Those that no other rank counts, as a shared KV head is."""
        if not self.is_owner:
            return values[:0]
        if self.layout.is_whole or not borrowed_boxes(self.layout, world_rank()):
            return values
        is_own = drop_borrowed(values.new_ones(self.block_shape, dtype=torch.bool), self.layout)
        return values[is_own.view(-1)[self.start : self.stop]]

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """The whole tensor. Every rank of the group calls it."""
        if self.is_read_alone:
            return values.view(self.layout.shape)
        if not self.can_communicate():
            self.refuse("Code inside a pipeline's step")
        self.group.require_all(f"reading the whole of {self.name}")
        block = self.in_block(values.detach().to(self.device))
        if not self.is_owner:
            block.zero_()
        elif not self.layout.is_whole:
            drop_borrowed(block, self.layout)
        whole = spread_block(block, self.layout)
        # As bytes, which is exact in every dtype, since all but one of the terms are zero.
        self.group.all_reduce(whole.view(-1).view(torch.uint8)).wait()
        return whole

    def refuse(self, operation: str) -> NoReturn:
        is_absent = self.pp_stages and self.slicing is None and self.start == self.stop
        raise RuntimeError(
            f"{operation} needs the whole of {self.name}, which is "
            f"{'on another pipeline stage' if is_absent else 'sharded'}. On every rank, use it inside "
            "`with colo_plugin.gathered(model, with_grads=...):`, or call redistribute(distspec.replicate()). "
            "to_local() gives this rank's share. To save, call save_model() or save_state() on every rank."
        )


def spread_block(block: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    """This rank's block in its place in the whole tensor, with zeros around it."""
    if layout.is_whole:
        return block
    whole = block.new_zeros(layout.shape)
    paste_block(whole, layout.block(world_rank()), block)
    return whole
