"""Shows a script's module hooks whole tensors.

A block is *open* during a pass in which a hook watches it on any tp rank. An open region runs gathered, an open
adapted layer gathers around each of its parts, and open layers keep whole sequences.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import world_rank
from colo_plugin.ops.embedding import Table
from colo_plugin.params.module_view import Reader
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor_parallel.hooks import is_watched
from colo_plugin.tensor_parallel.region import LinearRegion, Mode, Region, SplitLayers, SplitLinear
from colo_plugin.tensor_parallel.scaling import ScaleGradient
from colo_plugin.tensor_parallel.sequence import SequenceParallel

logger = logging.getLogger("colo_plugin")
_MOST_CHANGES = 1024  # of the hooks, between a forward pass and its backward


@dataclass(eq=False)
class _Block:
    """Parts that open together."""

    parts: Sequence[Region | SplitLinear | SequenceParallel]
    partial: list[ManagedParam] = field(default_factory=list)  # summed over tp, but whole on each rank while open
    was_opened: bool = False

    def is_watched(self) -> bool:
        return is_watched(module for part in self.parts for module in part.shows_shards)


def watch_hooks(
    structure: ModelStructure,
    split: SplitLayers,
    inside: Collection[ManagedParam],
    sequences: SequenceParallel,
    patches: Patches,
) -> None:
    """Call it after the probes. `inside` are the replicated weights that they found in local regions."""
    always_partial = set(split.partial)
    blocks = _region_blocks(split.regions, [param for param in inside if param not in always_partial])
    blocks += [_Block([linear], linear.partial_adapters()) for linear in split.linears if linear.shows_shards]
    if sequences.shows_shards:
        blocks.append(_Block([sequences], sequences.partial))
    if not blocks:
        return
    watch = _Watch(blocks, structure, sequences.context, patches)
    for block in blocks:
        for part in block.parts:
            patches.set(part, "is_open", partial(watch.is_open, block))
    for name in structure.above_layers:
        patches.wrap(structure.modules[name], "_call_impl", watch.call)


def _region_blocks(regions: Sequence[Region], inside: Iterable[ManagedParam]) -> list[_Block]:
    local = [region for region in regions if region.mode != Mode.GATHERED]
    block_of = {region: _Block([region]) for region in local}
    members = {region: set(region.module.modules()) for region in local}

    def join(together: Sequence[Region], params: list[ManagedParam]) -> None:
        old = list(dict.fromkeys(block_of[region] for region in together))
        block = _Block([part for each in old for part in each.parts], [p for each in old for p in each.partial])
        block.partial += params
        block_of.update({region: block for region in local if block_of[region] in old})

    # Attention may hand its own heads' keys or position biases to later layers.
    join([region for region in local if isinstance(region, LinearRegion) and region.heads], [])
    for param in inside:
        holders = [region for region in local if any(owner in members[region] for owner, _ in param.owners)]
        join(holders or local, [param])
    return list(dict.fromkeys(block_of.values()))


class _Watch:
    """Decides once a pass which blocks are open, and remembers it for that pass's recomputation."""

    def __init__(
        self, blocks: Sequence[_Block], structure: ModelStructure, context: PassContext, patches: Patches
    ) -> None:
        self.blocks = blocks
        self.linears = structure.linears
        self.context = context
        self.patches = patches
        # Autograd numbers its nodes in order. Each entry holds from a node's number on.
        self.history: deque[tuple[int, frozenset[_Block]]] = deque([(0, frozenset())], maxlen=_MOST_CHANGES)
        self.undecided_from: int | None = None

    def call(self, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not is_in_autograd():
            self.undecided_from = torch._C._autograd._get_sequence_nr()
        return call(*args, **kwargs)

    def is_open(self, block: _Block) -> bool:
        if is_in_autograd():
            number = torch._C._current_autograd_node()._sequence_nr()
            return block in next((blocks for start, blocks in reversed(self.history) if start <= number), ())
        if not self.context.is_running:  # the script calls a block by itself
            self.undecided_from = torch._C._autograd._get_sequence_nr()
        if self.undecided_from is not None:
            self._decide(self.undecided_from)
            self.undecided_from = None
        return block in self.history[-1][1]

    def _decide(self, start: int) -> None:
        # A script may put its hooks on the main process alone.
        flags = self.context.tp.all_reduce_max([block.is_watched() for block in self.blocks], "the module hooks")
        opened = [block for block, flag in zip(self.blocks, flags, strict=True) if flag]
        if frozenset(opened) == self.history[-1][1]:
            return
        if len(self.history) == 1 and not world_rank():
            logger.warning(
                "[colo] A module hook watches a tensor-parallel block. While it is there, the block runs on whole "
                "tensors, which takes more time and memory."
            )
        self.history.append((start, frozenset(opened)))
        for block in opened:
            if not block.was_opened:
                block.was_opened = True
                self._prepare(block)

    def _prepare(self, block: _Block) -> None:
        """Only now, so that a job with no hooks runs none of these wrappers."""
        is_open, params = partial(self.is_open, block), set(block.partial)
        # A region's local changes come and go, so they must lie on top of these.
        regions = [part for part in block.parts if isinstance(part, Region)]
        for region in regions:
            region.switch(is_local=False)
        for module in {owner for param in params for owner, _ in param.owners}:
            view: Any = module._parameters
            self.patches.set(view, "reader", partial(_read_scaled, is_open, params, view.reader))
            if module in self.linears or isinstance(module, nn.Embedding):  # these add their gradients themselves
                wrapper = partial(_run_scaled, is_open, self.context.tp.size)
                wrap_forward(module, Slot.TENSOR_PARALLEL, wrapper, self.patches)
        for part in block.parts:
            if isinstance(part, SplitLinear):
                part.wrap_parts(self.patches)
        for region in regions:
            self.patches.on_undo(partial(region.switch, is_local=False))


def _read_scaled(
    is_open: Callable[[], bool], params: Collection[ManagedParam], reader: Reader, param: ManagedParam
) -> torch.Tensor:
    values = reader(param)
    if param in params and not isinstance(values, Table) and is_open():
        return ScaleGradient.apply(values, 1 / param.context.tp.size)
    return values


def _run_scaled(is_open: Callable[[], bool], tp: int, forward: Forward, input: torch.Tensor) -> torch.Tensor:
    if not is_open():
        return forward(input)
    output = forward(ScaleGradient.apply(input, tp) if input.requires_grad else input)
    return ScaleGradient.apply(output, 1 / tp).clone()  # the model may change it in place
