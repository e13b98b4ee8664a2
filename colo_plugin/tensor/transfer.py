"""Moves a tensor from one layout to another: a pure plan, and the code that follows it."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.tensor.layout import Box, Partial, Replicate, TensorLayout, common_boxes, cut_block


class Move(NamedTuple):
    sender: int
    source: Box
    target: Box


@lru_cache(maxsize=4096)
def moves_to(receiver: int, source: TensorLayout, target: TensorLayout) -> list[Move]:
    """The pieces whose sum is `receiver`'s part of `target`."""
    if (source.mesh.shape, source.placements) == (target.mesh.shape, target.placements):
        return [Move(source.mesh.ranks[target.mesh.ranks.index(receiver)], (), ())]
    if any(target.term(receiver)):
        return []
    moves, seen = [], set()
    # What the receiver already holds comes first, so that it is not sent again.
    for sender in sorted(source.mesh.ranks, key=lambda rank: rank != receiver):
        for here, there in common_boxes(source.block(sender), target.block(receiver)):
            piece = (source.term(sender), tuple((part.start, part.stop) for part in there))
            if piece not in seen:
                seen.add(piece)
                moves.append((piece[0], Move(sender, here, there)))
    # One order of addition on every receiver keeps replicas bitwise equal.
    return [move for _, move in sorted(moves, key=lambda entry: entry[0])]


def transfer(local: torch.Tensor, source: TensorLayout, target: TensorLayout, group: Group) -> torch.Tensor:
    """This rank's part of `target`. Every rank of both meshes calls it."""
    me = world_rank()
    sends = [
        (local[move.source].contiguous(), receiver)
        for receiver in target.mesh.ranks
        for move in moves_to(receiver, source, target)
        if move.sender == me != receiver
    ]
    result = local.new_zeros(target.local_shape(me))
    incoming = moves_to(me, source, target) if me in target.mesh.ranks else []
    pieces = [local[m.source] if m.sender == me else local.new_empty(result[m.target].shape) for m in incoming]
    receives = [(piece, move.sender) for piece, move in zip(pieces, incoming, strict=True) if move.sender != me]
    group.exchange(sends, receives, "a reshard").wait()
    combine = torch.Tensor.add_ if Partial() in source.placements else torch.Tensor.copy_
    for piece, move in zip(pieces, incoming, strict=True):
        combine(result[move.target], piece)
    return result


def take(value: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    """This rank's part of a whole value, as a new tensor."""
    me = world_rank()
    if me not in layout.mesh.ranks or any(layout.term(me)):
        return value.new_zeros(layout.local_shape(me))
    return cut_block(value, layout.block(me)).clone(memory_format=torch.contiguous_format)


@lru_cache(maxsize=4096)
def borrowed_boxes(layout: TensorLayout, rank: int) -> list[Box]:
    """The parts of `rank`'s shard that an earlier rank also holds, on a mesh of one axis."""
    earlier = itertools.takewhile(lambda other: other != rank, layout.mesh.ranks)
    return [here for other in earlier for here, _ in common_boxes(layout.block(rank), layout.block(other))]


def drop_borrowed(local: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    """Zero, in place, the spans of this rank's shard that another rank owns, so that a sum counts them once."""
    for box in borrowed_boxes(layout, world_rank()):
        local[box] = 0
    return local


class Reshard(torch.autograd.Function):
    """`transfer`, differentiably. A replica's gradient is taken to be the same on every rank."""

    @staticmethod
    def forward(
        ctx: Any, local: torch.Tensor, source: TensorLayout, target: TensorLayout, group: Group
    ) -> torch.Tensor:
        ctx.route = (_gradient_layout(target), _gradient_layout(source), group)
        return transfer(local, source, target, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return transfer(grad, *ctx.route), None, None, None


def _gradient_layout(layout: TensorLayout) -> TensorLayout:
    # Each term of a sum gets the whole gradient.
    return TensorLayout(
        layout.shape, layout.mesh, tuple(Replicate() if p == Partial() else p for p in layout.placements)
    )
