"""Steps parameters whole, each on one rank, for an optimizer that is not elementwise.

A step goes in rounds. In each, the ranks send their slices of a few weights and gradients to the owners, which call the
optimizer and send the new weights back. Between rounds, an owner keeps only the state.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.nested import map_tensors_in
from colo_plugin.comm.group import Group, Transfer, world_rank
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.engine.optimizer_calls import marks_of
from colo_plugin.engine.optimizer_state import Owned, StateByParameter, is_movable
from colo_plugin.engine.owners import Owners, sources
from colo_plugin.memory.device import Kind, Place
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.layout import Spans, cut_block, paste_block, span_length, whole_block
from colo_plugin.zero.param_slice import ParamSlice

ROUND_SIZE = 2**24  # elements
_BYTES_PER_ELEMENT = 32  # weight and gradient, their pieces on the way, and state that comes from the host
Call = Callable[[dict[torch.Tensor, torch.Tensor]], None]  # steps these stand-ins, which are by parameter


def extent_of(param_slice: ParamSlice) -> Extent:
    return Extent(param_slice.param.layout.block(world_rank()), param_slice.start, param_slice.stop)


class _Assembly:
    """Receive buffers for the slices of one tensor, which must all exist before the transfers start."""

    def __init__(self, shape: torch.Size, empty: Callable[[int], torch.Tensor]) -> None:
        self.shape = shape
        self.empty = empty
        self.blocks: dict[tuple[Spans, ...], torch.Tensor] = {}

    def room_for(self, extent: Extent) -> torch.Tensor:
        if extent.block not in self.blocks:
            self.blocks[extent.block] = self.empty(math.prod(map(span_length, extent.block)))
        return self.blocks[extent.block][extent.start : extent.stop]

    def put(self, extent: Extent, values: torch.Tensor) -> None:
        if len(values) == self.shape.numel():  # as on a pipeline stage, which needs no copy
            self.blocks[extent.block] = values
        else:
            self.room_for(extent).copy_(values)

    def finish(self) -> torch.Tensor:
        everything = whole_block(self.shape)
        if everything in self.blocks:
            return self.blocks.pop(everything).view(self.shape)
        whole = self.empty(self.shape.numel()).view(self.shape)
        while self.blocks:
            paste_block(whole, *self.blocks.popitem())
        return whole


class WholeStep:
    """Owns the choice of owners, which never changes for a parameter, and the transfers to and from them."""

    def __init__(self, state: StateByParameter, mesh: ParallelMesh, is_split: bool) -> None:
        self.state = state
        self.store = state.store
        self.device = state.store.device
        self.world = mesh.world if is_split else Group.alone()
        self.owners = Owners(mesh.dims, min(ROUND_SIZE, self.device.capacity // 16 // _BYTES_PER_ELEMENT))
        self.params: list[ManagedParam] = []  # in the same order on every rank
        self._rounds: defaultdict[int, list[Owned]] = defaultdict(list)  # those that this rank takes part in
        self._extents: dict[ManagedParam, dict[int, Extent]] = {}  # by rank

    def add(self, params: Sequence[ManagedParam]) -> None:
        """Every rank adds the same ones."""
        if params and not self.params:  # the ranks must form the same rounds, whatever their devices
            self.owners.round_size = -self.world.all_reduce_max([-self.owners.round_size], "the optimizer's rounds")[0]
        for param in sorted(params, key=lambda param: -param.spec.shape.numel()):
            copies = self.owners.add(param.spec)
            ownership = next((each for each in copies if world_rank() in each.ranks), copies[0])
            stand_in = torch.nn.Parameter(self._nothing(param))
            vars(stand_in).update(marks_of(param.public))
            owned = Owned(self.state.bindings[param.public].slice, stand_in, ownership, copies[0].owner)
            self.state.owned[param.public] = owned
            self.state.held.stepped_whole.add(param)
            self.params.append(param)
            if world_rank() in ownership.ranks:
                self._rounds[ownership.round].append(owned)

    @property
    def working_bytes(self) -> int:
        """What a round takes on the device, the same on every rank."""
        sizes = [param.spec.shape.numel() for param in self.params]
        return _BYTES_PER_ELEMENT * min(sum(sizes), max([self.owners.round_size, *sizes]))

    def step(
        self,
        members: Collection[ManagedParam],
        touched: Collection[ManagedParam],
        grads: Mapping[ManagedParam, torch.Tensor],
        call: Call,
    ) -> None:
        """Every rank calls it. `grads` are this rank's slices for those that are `touched`."""
        self._learn_extents()
        for number in sorted(self._rounds):
            batch = [owned for owned in self._rounds[number] if owned.slice.param in members]
            weights = {owned: self._on_device(owned, owned.slice.stepped) for owned in batch}
            for owned, whole in self._gather(weights).items():
                owned.stand_in.data = whole
            learning = (owned for owned in batch if owned.slice.param in touched)
            self._give_gradients({owned: grads.get(owned.slice.param, weights[owned]) for owned in learning})
            if mine := [owned for owned in batch if owned.is_mine]:
                self._call(mine, call)
            self._scatter(weights)
            for owned in mine:
                owned.stand_in.data = self._nothing(owned.slice.param)
            weights.clear()

    def _nothing(self, param: ManagedParam) -> torch.Tensor:
        return torch.empty(0, dtype=param.spec.dtypes.reduced, device=self.device.torch_device)

    def _learn_extents(self) -> None:
        if not (new := self.params[len(self._extents) :]):
            return
        mine = [extent_of(self.state.owned[param.public].slice) for param in new]
        everyone = dict(zip(self.world.ranks, self.world.all_gather_object(mine, "the slices"), strict=True))
        for index, param in enumerate(new):
            extents = {
                rank: everyone[rank][index]
                for rank in self.state.owned[param.public].ownership.ranks
                if rank in everyone
            }
            self._extents[param] = {rank: extent for rank, extent in extents.items() if extent.stop}
        # NCCL needs every rank in a group's first call, and a round involves only some.
        self.world.all_reduce(torch.zeros(1, device=self.device.torch_device)).wait()

    def _is_on_host(self, owned: Owned) -> bool:
        return bool(owned.slice.stop) and self.store.place_of(owned.slice.param) == Place.HOST

    def _on_device(self, owned: Owned, values: torch.Tensor) -> torch.Tensor:
        flat = values.reshape(-1)
        return self.device.moved_to(flat, Place.DEVICE, Kind.OPTIMIZER) if self._is_on_host(owned) else flat

    def _give_gradients(self, grads: Mapping[Owned, torch.Tensor]) -> None:
        for owned, whole in self._gather({each: self._on_device(each, grad) for each, grad in grads.items()}).items():
            owned.stand_in.grad = whole

    def _gather(self, slices: Mapping[Owned, torch.Tensor]) -> dict[Owned, torch.Tensor]:
        """From this rank's flat slices, the whole tensors that it owns."""
        me = world_rank()
        sends: list[Transfer] = []
        receives: list[Transfer] = []
        assemblies = {}
        for owned, values in slices.items():
            spec, owner = owned.slice.param.spec, owned.ownership.owner
            if owned.is_mine:
                empty = partial(self.device.empty, dtype=spec.dtypes.reduced, place=Place.DEVICE, kind=Kind.OPTIMIZER)
                assemblies[owned] = _Assembly(spec.shape, empty)
            for rank, extent in sources(self._extents[owned.slice.param], owner).items():
                if rank == me:
                    piece = values[extent.start - owned.slice.start :]
                    if owned.is_mine:
                        assemblies[owned].put(extent, piece)
                    else:
                        sends.append((piece, owner))
                elif owned.is_mine:
                    receives.append((assemblies[owned].room_for(extent), rank))
        self.world.exchange(sends, receives, "the slices for the optimizer").wait()
        return {owned: assembly.finish() for owned, assembly in assemblies.items()}

    def _call(self, mine: list[Owned], call: Call) -> None:
        def move(tensor: torch.Tensor, place: Place) -> torch.Tensor:
            if not is_movable(tensor):
                return tensor
            if self.store.offloads:
                return self.device.moved_to(tensor, place, Kind.OPTIMIZER)
            return self.device.enter(tensor, Place.DEVICE, Kind.OPTIMIZER)

        def move_state(place: Place) -> None:
            for owned in mine:
                entries: dict[str, Any] = self.state.held.get(owned.stand_in, {})
                entries.update(map_tensors_in(entries, partial(move, place=place)))

        move_state(Place.DEVICE)
        call({owned.slice.param.public: owned.stand_in for owned in mine})
        for owned in mine:
            owned.stand_in.grad = None
        move_state(Place.HOST)

    def _scatter(self, slices: Mapping[Owned, torch.Tensor]) -> None:
        """From the owners' new weights into these flat slices, and on to the host if they came from there."""
        sends: list[Transfer] = []
        receives: list[Transfer] = []
        for owned, values in slices.items():
            if not owned.is_mine:
                receives.append((values, owned.ownership.owner))
                continue
            flat_block = cache(partial(_flat_block, owned.stand_in.detach()))
            for rank, extent in self._extents[owned.slice.param].items():
                piece = flat_block(extent.block)[extent.start : extent.stop]
                if rank != world_rank():
                    sends.append((piece, rank))
                elif piece.data_ptr() != values.data_ptr():
                    values.copy_(piece)
        self.world.exchange(sends, receives, "the optimizer's new weights").wait()
        for owned, values in slices.items():
            if self._is_on_host(owned):
                self.device.copy(owned.slice.stepped.view(-1), values, Place.HOST)()


def _flat_block(whole: torch.Tensor, block: tuple[Spans, ...]) -> torch.Tensor:
    return cut_block(whole, block).contiguous().view(-1)
