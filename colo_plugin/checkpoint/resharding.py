"""Brings each rank the whole weights of the files that it writes, in one exchange among all ranks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from colo_plugin.checkpoint.extent import Extent, assemble
from colo_plugin.checkpoint.gather import Held
from colo_plugin.checkpoint.sharing import transfers
from colo_plugin.comm.group import Group
from colo_plugin.tensor.deferred import Deferred, leaves_of
from colo_plugin.tensor.layout import Spans, span_length, whole_block

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]
Blocks = dict[tuple[Spans, ...], torch.Tensor]  # a parameter's tensor-parallel shards, flattened


class Resharder:
    """Every rank has a deferred tensor for each parameter, and derives the files' tensors from them in the same way.

    Before `fetch`, reading one is a collective, so all ranks must read the same. After it, a rank reads what it has
    fetched, from any thread, and training may change the weights.
    """

    def __init__(self, held: Held, world: Group) -> None:
        self.held = held
        self.world = world.on_host()
        self.holders: dict[str, dict[Extent, list[int]]] = {}
        extents = {name: extent for name, (extent, _) in held.items()}
        for rank, theirs in enumerate(world.all_gather_object(extents, "the list of weights to gather")):
            for name, extent in theirs.items():
                self.holders.setdefault(name, {}).setdefault(extent, []).append(rank)
        self._dtypes: dict[str, torch.dtype] = {}
        self._fetched: dict[str, Blocks] | None = None
        self._latest: dict[str, torch.Tensor] = {}  # one stacked tensor may be saved as many

    def deferred(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Deferred:
        def read() -> torch.Tensor:
            if name not in self._latest:
                self._latest = {name: _whole(shape, dtype, self._blocks_of(name))}
            return self._latest[name]

        self._dtypes[name] = dtype
        return _Parameter.named(name, shape, dtype, read)

    def bytes_by_rank(self, names: Iterable[str]) -> Counter[int]:
        """How much of these parameters each rank stores."""
        counts: Counter[int] = Counter()
        for name in names:
            for extent, ranks in self.holders[name].items():
                counts.update(dict.fromkeys(ranks, (extent.stop - extent.start) * self._dtypes[name].itemsize))
        return counts

    def fetch(self, wanted: Sequence[Collection[str]], allocate: Allocate) -> None:
        """`wanted` has the names for each rank."""
        self._fetched = self._exchange(wanted, allocate)
        self._latest = {}
        self.held = {}  # the background thread must not keep the device's memory alive

    def _blocks_of(self, name: str) -> Blocks:
        if self._fetched is None:
            return self._exchange([[name]] * self.world.size, _fresh)[name]
        return self._fetched[name]

    def _exchange(self, wanted: Sequence[Collection[str]], allocate: Allocate) -> dict[str, Blocks]:
        world, me = self.world, self.world.index
        mine = [each for each in transfers(self.holders, wanted) if me in (each.source, each.target)]
        fetched: dict[str, Blocks] = {name: {} for name in wanted[me]}
        receives = []
        with world.failing_together("taking a snapshot of the weights"):
            for name, extent, source, _ in (each for each in mine if each.target == me):
                blocks = fetched[name]
                if extent.block not in blocks:
                    blocks[extent.block] = allocate([math.prod(map(span_length, extent.block))], self._dtypes[name])
                piece = blocks[extent.block][extent.start : extent.stop]
                if source == me:
                    values = self.held[name][1].detach()
                    piece.view(values.shape).copy_(values)
                else:
                    receives.append((piece, world.ranks[source]))
        # With all receives posted no send can block another, and each rank starts at a different peer.
        arriving = world.exchange([], receives, "the weights of this rank's files")
        sends = [each for each in mine if each.target != me]
        for name, _, _, target in sorted(sends, key=lambda each: (each.target - me) % world.size):
            world.exchange([(self.held[name][1].cpu(), world.ranks[target])], [], f"a part of {name}").wait()
        arriving.wait()
        return fetched


class _Parameter(Deferred):
    parameter_name: str

    @classmethod
    def named(cls, name: str, shape: torch.Size, dtype: torch.dtype, read: Callable[[], torch.Tensor]) -> _Parameter:
        tensor = cls(shape, dtype, "cpu", read)
        tensor.parameter_name = name
        return tensor


def parameters_in(tensor: torch.Tensor) -> set[str]:
    """The names of the resharder's parameters that reading `tensor` would read."""
    return {leaf.parameter_name for leaf in leaves_of(tensor) if isinstance(leaf, _Parameter)}


def _fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="cpu")


def _whole(shape: torch.Size, dtype: torch.dtype, blocks: Blocks) -> torch.Tensor:
    if whole_block(shape) in blocks:
        return blocks[whole_block(shape)].view(shape)
    return assemble(shape, dtype, ((Extent(block, 0, flat.numel()), flat) for block, flat in blocks.items()))
