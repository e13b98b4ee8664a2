"""The weights of one layer in one flat buffer, with their gradient and optimizer state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.memory.device import Device, Kind, Place, Wait
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.ops.weight import Weight
from colo_plugin.tensor.layout import cut_block
from colo_plugin.tensor.on_disk import cheapest_view
from colo_plugin.tensor.sharded_tensor import ShardedTensor
from colo_plugin.zero.homes import ASSUMED_STATES
from colo_plugin.zero.tp_gradients import sum_over_tp

ALIGNMENT = 16  # elements; matmul kernels want aligned rows


class WorkingCopy(StatefulTensor):
    """A buffer that exists only on the device. Evicting it means dropping it, once its value is safe."""

    def __init__(self, device: Device, kind: Kind, release: Callable[[], None]) -> None:
        super().__init__(None, device, Place.DEVICE, kind)
        self.release = release

    def evict(self) -> None:
        self.release()

    def free(self) -> None:
        if self.payload is not None:
            self.trans_state(TensorState.HOLD)
            self.trans_state(TensorState.FREE)


@dataclass(eq=False)
class Piece:
    """The stretch of one flattened weight that this rank updates."""

    weight: Weight
    start: int
    stop: int
    place: slice  # in the rank's own part of the chunk
    parameter: torch.Tensor  # what the optimizer steps

    def view(self, own_part: torch.Tensor) -> torch.Tensor:
        flat = own_part[self.place]
        return flat.view(self.weight.local_shape) if len(flat) == self.weight.local_shape.numel() else flat


def _aligned(numel: int, unit: int = ALIGNMENT) -> int:
    return -(-numel // unit) * unit


def chunk_length(weights: list[Weight], dp: int, is_alike: bool) -> int:
    """`is_alike` makes it the same on every tp rank, so that they all evict alike."""
    ranks = weights[0].layout.mesh.ranks if is_alike else [world_rank()]
    longest = max(sum(_aligned(math.prod(w.layout.local_shape(rank))) for w in weights) for rank in ranks)
    return _aligned(max(longest, 1), ALIGNMENT * dp)


class Chunk:
    """At its home lie the stored weights, the reduced gradient and the optimizer's part. The rest comes and goes."""

    def __init__(self, weights: list[Weight], length: int, stage: int, is_paged: bool, dp: Group, device: Device):
        self.weights, self.stage, self.is_paged, self.dp, self.device = weights, stage, is_paged, dp, device
        self.dtype, self.is_trainable = weights[0].dtype, weights[0].is_trainable
        self.is_tied = any(len(weight.owners) > 1 for weight in weights)
        self.step_dtype = torch.promote_types(self.dtype, torch.float32)
        self.length, self.home = length, Place.DEVICE
        sizes = (_aligned(weight.local_shape.numel()) for weight in weights)
        self.offsets = dict(zip(weights, itertools.accumulate(sizes, initial=0), strict=False))
        self.own_length = self.length // dp.size if stage else self.length
        self.own_start = self.own_length * dp.index if stage else 0

        self.master: torch.Tensor | None = None  # for half-precision weights
        self.total: torch.Tensor | None = None  # the reduced gradient of the own part
        self.spare: torch.Tensor | None = None  # a whole gradient buffer, kept between steps
        self.has_total = False
        self.pieces: list[Piece] = []
        self.optimizer_state: Mapping[torch.Tensor, dict[str, Any]] = {}
        self.counters_follow = False  # fused optimizers keep their step counts beside the parameters

        self.copy = WorkingCopy(device, Kind.PARAMETERS, self.drop_copy)
        self.grad = WorkingCopy(device, Kind.GRADIENTS, lambda: None)
        self.written: set[Weight] = set()
        self._arriving: Wait | None = None
        self._views: dict[Weight, torch.Tensor] = {}

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    @property
    def grad_nbytes(self) -> int:
        return self.length * self.step_dtype.itemsize * self.is_trainable

    @property
    def needs_copy(self) -> bool:
        return self.stage == 3 or self.home == Place.HOST

    @property
    def keeps_gradient(self) -> bool:
        """Whether the whole gradient buffer stays on the device for good."""
        return self.stage <= 1 and self.home == Place.DEVICE

    @property
    def bytes_to_flush(self) -> int:
        """What opening and flushing the gradient would newly take on the device."""
        is_there = self.grad.payload is not None or (self.spare is not None and not self.has_total)
        needs_total = self.total is None and self.home == Place.DEVICE and not self.keeps_gradient
        return self.grad_nbytes * (not is_there) + self.own_length * self.step_dtype.itemsize * needs_total

    @property
    def bytes_to_update(self) -> int:
        """What an optimizer step would newly take on the device: the first moments, or a buffer to gather in."""
        if self.home == Place.HOST:
            return self.nbytes * (self.is_trainable and self.stage in (1, 2))
        fresh = (piece.parameter.nbytes for piece in self.pieces if piece.parameter not in self.optimizer_state)
        return ASSUMED_STATES * sum(fresh)

    def own_part(self, flat: torch.Tensor) -> torch.Tensor:
        return flat if len(flat) == self.own_length else flat[self.own_start : self.own_start + self.own_length]

    def part(self, flat: torch.Tensor, weight: Weight) -> torch.Tensor:
        return flat.narrow(0, self.offsets[weight], weight.local_shape.numel()).view(weight.local_shape)

    def _range(self, weight: Weight, start: int, length: int) -> tuple[int, int, slice]:
        """Which of a weight's elements fall into a stretch of the chunk, and where in that stretch."""
        offset = self.offsets[weight] - start
        first, last = max(-offset, 0), min(length - offset, weight.local_shape.numel())
        return (first, last, slice(offset + first, offset + last)) if first < last else (0, 0, slice(0, 0))

    def stored_range(self, weight: Weight) -> tuple[int, int, torch.Tensor]:
        flat = self.stored.payload
        first, last, place = self._range(weight, self.own_start if self.stage == 3 else 0, len(flat))
        return first, last, flat[place]

    def allocate(self, home: Place) -> None:
        self.home = home
        length = self.own_length if self.stage == 3 else self.length
        self._store(self.device.empty(length, self.dtype, home, Kind.PARAMETERS).zero_())

    def _store(self, flat: torch.Tensor) -> None:
        self.stored = (ShardedTensor.from_shard if self.stage == 3 else ShardedTensor)(flat, self.dp)
        self._views = {}

    def load(self, weight: Weight, whole: torch.Tensor) -> None:
        """Take this rank's part of a weight's whole value."""
        first, last, target = self.stored_range(weight)
        if first < last:
            target.copy_(cut_block(cheapest_view(whole), weight.layout.block(world_rank())).reshape(-1)[first:last])

    def read(self, weight: Weight) -> torch.Tensor:
        if weight not in self._views:
            self.finish_fetch()
            flat = self.copy.payload if self.needs_copy else self.stored.payload
            assert flat is not None
            self._views[weight] = self.part(flat, weight).data  # with a version count of its own
        return self._views[weight]

    def start_fetch(self) -> None:
        """Bring the whole weights to the device. At stage 3 every dp rank calls it."""
        self.finish_fetch()
        if self.copy.payload is None:
            self.copy.hold(self.device.borrow(self.length, self.dtype, Place.DEVICE, Kind.PARAMETERS))
        flat = self.copy.payload
        assert flat is not None
        target = self.own_part(flat) if self.stored.is_sharded else flat
        if self.home == Place.DEVICE:
            target.copy_(self.stored.payload)
            self._arriving = self.dp.all_gather(flat).wait
            return
        self._arriving = self.device.copy(target, self.stored.payload, Place.DEVICE)
        if self.stored.is_sharded:
            with self.device.behind_uploads():
                self.finish_fetch()
                self._arriving = self.dp.all_gather(flat).wait

    def finish_fetch(self) -> None:
        if wait := self._arriving:
            self._arriving = None
            wait()

    def drop_copy(self) -> None:
        # Only references are dropped, never storage, so an operation that still holds a view stays valid.
        self.finish_fetch()
        self.copy.free()
        self._views = {}

    def open_gradient(self) -> torch.Tensor:
        if self.grad.payload is None:
            if self.spare is None and self.keeps_gradient and not self.has_total:
                self.spare = self._new_gradient()
            self.grad.hold(self._new_gradient() if self.spare is None or self.has_total else self.spare)
        assert self.grad.payload is not None
        return self.grad.payload

    def _new_gradient(self) -> torch.Tensor:
        allocate = self.device.empty if self.keeps_gradient else self.device.borrow
        return allocate(self.length, self.step_dtype, Place.DEVICE, Kind.GRADIENTS)

    def flush(self) -> Iterator[None]:
        """Average the working gradient over dp and add it to the total. It yields while bytes are in flight.

        Flushes add up, so one that comes too early, or that another rank asked for, costs only time.
        """
        flat, is_first = self.open_gradient(), not self.has_total
        for weight in self.weights:
            if weight not in self.written:
                self.part(flat, weight).zero_()
        self.grad.free()
        self.written, self.has_total = set(), True
        sum_over_tp({weight: self.part(flat, weight) for weight in self.weights})
        pending = self.dp.reduce_scatter(flat) if self.stage else self.dp.all_reduce(flat)
        yield
        pending.wait()
        part, scale = self.own_part(flat), 1 / self.dp.size
        if flat is self.spare:
            self.total = part.mul_(scale) if self.dp.size > 1 else part
            return
        if self.total is None:
            self.total = self.device.empty(self.own_length, self.step_dtype, self.home, Kind.GRADIENTS)
        if self.home == Place.HOST:
            staged = self.total if is_first else self.device.borrow(len(part), part.dtype, Place.HOST, Kind.GRADIENTS)
            wait = self.device.copy(staged, part, Place.HOST)
            yield
            wait()
            part = staged
        with self.device.on_host():
            if not is_first:
                self.total.add_(part, alpha=scale)
            elif part is not self.total or scale != 1:
                torch.mul(part, scale, out=self.total)

    def clear_gradient(self) -> None:
        self.grad.free()
        self.written, self.has_total = set(), False

    def make_pieces(self) -> None:
        ranges = {weight: self._range(weight, self.own_start, self.own_length) for weight in self.weights}
        empty = torch.empty(0, dtype=self.step_dtype)
        self.pieces = [Piece(weight, *part, empty.clone()) for weight, part in ranges.items() if part[1]]
        if self.dtype != self.step_dtype:
            self.master = self.device.empty(self.own_length, self.step_dtype, self.home, Kind.OPTIMIZER)
            self.reset_master()
        self._point_pieces()

    def reset_master(self) -> None:
        if self.master is not None:
            self.master.copy_(self.own_part(self.stored.payload))

    def _point_pieces(self) -> None:
        values = self.own_part(self.stored.payload) if self.master is None else self.master
        for piece in self.pieces:
            piece.parameter.data = piece.view(values)

    def spread_update(self) -> Wait:
        """After a step, bring the stored weights of every dp rank up to date."""
        stored = self.stored.payload
        self.drop_copy()
        if self.master is not None:
            self.own_part(stored).copy_(self.master)
        if self.stage in (1, 2):
            if self.home == Place.DEVICE:
                return self.dp.all_gather(stored).wait
            flat = self.device.borrow(self.length, self.dtype, Place.DEVICE, Kind.PARAMETERS)
            self.device.copy(self.own_part(flat), self.own_part(stored), Place.DEVICE)()
            self.dp.all_gather(flat).wait()
            self.device.copy(stored, flat, Place.HOST)()
        return lambda: None

    def state_tensors(self) -> Iterator[tuple[dict[str, Any], str]]:
        for piece in self.pieces:
            state = self.optimizer_state.get(piece.parameter, {})
            yield from ((state, key) for key, value in state.items() if isinstance(value, torch.Tensor))

    def move_home(self, home: Place) -> None:
        """No flush may be in flight."""

        def moved(tensor: torch.Tensor | None, kind: Kind) -> Any:
            return None if tensor is None else self.device.moved_to(tensor, home, kind)

        self.drop_copy()
        self.home, self.spare = home, None
        self.total = moved(self.total if self.has_total else None, Kind.GRADIENTS)
        self.master = moved(self.master, Kind.OPTIMIZER)
        self._store(moved(self.stored.payload, Kind.PARAMETERS))
        self._point_pieces()
        for state, key in self.state_tensors():
            if state[key].dim() or self.counters_follow:
                state[key] = moved(state[key], Kind.OPTIMIZER)
