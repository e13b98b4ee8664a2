"""Runs long rows through an MLP in tiles, each recomputed in backward, so only one tile's wide tensors are alive."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from colo_plugin.activations.module_state import as_it_is_now
from colo_plugin.activations.tile_plan import mlp_tile_length
from colo_plugin.activations.tokenwise import is_tokenwise
from colo_plugin.ops.linear import as_rows, compute_dtype
from colo_plugin.ops.tokens.shard import on_own_tokens
from colo_plugin.params.module_view import params_of
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.recomputation import History
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure


class Tiles:
    """One model's MLPs. Nothing is wrapped before the first long row, so ordinary lengths run none of this.

    Tiles have collectives of their own under tp, so the tp ranks tile alike. Recomputation tiles as its forward did.
    """

    def __init__(
        self,
        structure: ModelStructure,
        context: PassContext,
        device_bytes: int,
        autocast_dtype: torch.dtype | None,
        is_watched: Callable[[Iterable[nn.Module]], bool],
        patches: Patches,
    ) -> None:
        """`device_bytes` is equal on the tp ranks."""
        self.structure = structure
        self.context = context
        self.device_bytes = device_bytes
        self.is_watched = is_watched
        self.patches = patches
        params = [params_of(linear).get("weight") for linear in structure.linears if linear not in structure.heads]
        dtypes = [param.dtype for param in params if param] + [format.dtype for format in structure.four_bit.values()]
        self._widest = max(map(self._width_of, structure.linears.keys() - structure.heads), default=0)
        itemsize = max((dtype.itemsize for dtype in dtypes), default=4)
        self._itemsize = autocast_dtype.itemsize if autocast_dtype else itemsize
        self._wrapped: set[nn.Module] = set()
        self._tiled: History[frozenset[nn.Module]] = History(frozenset())

    def _width_of(self, linear: nn.Module) -> int:
        """Its longer side, as an even share of the tp ranks."""
        if (weight := params_of(linear).get("weight")) is None:
            return 0
        return max(weight.spec.matrix_shape) // (self.context.tp.size if weight.spec.split else 1)

    @cached_property
    def _candidates(self) -> dict[nn.Module, int]:
        """The blocks within the layers that hold linear layers, with their widths."""
        structure, found = self.structure, {}
        for layer in (layer for stack in structure.stacks.values() for layer in stack):
            for block in list(layer.modules())[1:]:
                bases = (structure.adapted.get(child, [child])[0] for child in block.children())
                widths = [self._width_of(base) for base in bases if base in structure.linears]
                if len(widths) > 1 and block not in structure.adapted:
                    found[block] = max(widths)
        return found

    def begin_pass(self, num_tokens: int) -> None:
        """Every tp rank calls it, with the tokens that each holds."""
        blocks: frozenset[nn.Module] = frozenset()
        if mlp_tile_length(num_tokens, self._widest, self._itemsize, self.device_bytes) < num_tokens:
            blocks = self._tileable()
        self._tiled.note(blocks, torch._C._autograd._get_sequence_nr())
        for block in blocks - self._wrapped:
            self._wrapped.add(block)
            wrap_forward(block, Slot.TILES, partial(self._run_block, block), self.patches)

    def _tileable(self) -> frozenset[nn.Module]:
        """Asked anew, since a script may add a hook or patch a forward. A hook inside a block must see whole rows."""
        objections = [
            self.is_watched(list(block.modules())[1:]) or not is_tokenwise(block, self.structure)
            for block in self._candidates
        ]
        agreed = self.context.tp.all_reduce_max(objections, "the blocks that run in tiles") if objections else []
        return frozenset(block for block, objection in zip(self._candidates, agreed, strict=True) if not objection)

    def _is_tiled(self, block: nn.Module) -> bool:
        if (node := torch._C._current_autograd_node()) is None:
            return self.context.is_running and block in self._tiled.latest
        return block in self._tiled.at(node)

    def _run_block(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not self._is_tiled(block):
            return forward(*args, **kwargs)
        return on_own_tokens(partial(self._run_tokens, self._candidates[block], as_it_is_now(block, forward)), args[0])

    def _run_tokens(self, width: int, forward: Forward, x: torch.Tensor) -> torch.Tensor:
        num_tokens = x.shape[:-1].numel()
        length = mlp_tile_length(num_tokens, width, compute_dtype(x).itemsize, self.device_bytes)
        if length == num_tokens:
            return forward(x)
        return torch.cat(_run_tiles(forward, as_rows(x), length)).unflatten(0, x.shape[:-1])


def _run_tiles(forward: Forward, rows: torch.Tensor, length: int) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return [forward(tile) for tile in rows.split(length)]
    if not rows.requires_grad:
        return [checkpoint(forward, tile, use_reentrant=False) for tile in rows.split(length)]
    if isinstance(torch._C._current_autograd_node(), CheckpointFunction._backward_cls):
        # Nodes that are made in backward have another thread's numbers, by which no forward pass can be found again.
        return [checkpoint(forward, tile, use_reentrant=True) for tile in rows.split(length)]
    # A layer's recomputation stops at the last tensor that it saved. So the rows are saved once, before any tile runs,
    # and each tile is then recomputed only once.
    rows = _SaveRows.apply(rows)
    outputs = []
    for index, tile in enumerate(rows.split(length)):
        unpack = partial(_read_tile, rows.grad_fn, slice(index * length, (index + 1) * length))
        with torch.autograd.graph.saved_tensors_hooks(_forget_tile, unpack):
            outputs.append(checkpoint(forward, tile, use_reentrant=False))
    return outputs


def _forget_tile(tensor: torch.Tensor) -> torch.Tensor | None:
    """Some releases of torch save an empty tensor beside it."""
    return None if tensor.numel() else tensor


def _read_tile(node: Any, tile: slice, packed: torch.Tensor | None) -> torch.Tensor:
    if packed is not None:
        return packed
    if node.rows is None:  # a checkpoint gives each tensor only once
        node.rows = node.saved_tensors[0].detach()
    return node.rows[tile]


class _SaveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows)
        ctx.rows = None
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        ctx.rows = None
        return grad
