"""Holds every weight and gradient of this rank in chunks, and reduces the gradients."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from colo_plugin.comm.group import Group
from colo_plugin.memory.device import Device, Place
from colo_plugin.ops.weight import Weight
from colo_plugin.zero.chunk import Chunk, chunk_length
from colo_plugin.zero.homes import Footprint
from colo_plugin.zero.lockstep import Lockstep, Work
from colo_plugin.zero.pager import Pager
from colo_plugin.zero.record import Unit


class ChunkStore:
    def __init__(self, device: Device, dp: Group, tp: Group, stage: int, placement: str | None) -> None:
        self.device, self.dp, self.placement = device, dp, placement
        self.stage = stage if dp.size > 1 else 0
        self.offloads = placement in ("cpu", "auto")
        self.lockstep = Lockstep(dp)
        self.pager = Pager(device, self.lockstep, placement)
        if self.pager.auto:
            # Evicting a gradient takes collectives over tp and dp, so the tp ranks must not disagree on it.
            self.pager.auto.agree = lambda nbytes: tp.largest([nbytes], "what to evict")[0]
        self.chunks = self.lockstep.chunks
        self.chunk_of: dict[Weight, Chunk] = {}
        self.unit_of: dict[Chunk, Unit] = {}
        self.touched: set[Weight] = set()  # got a gradient in this step, on this rank
        self.is_last_backward = False
        self.is_accumulating = False  # a backward pass has run in this step, on every rank
        self.arrivals: Counter[Chunk] = Counter()
        self.expected: dict[Chunk, int] = {}

    def add(self, weights: list[Weight], unit_of: Callable[[str], str], on_loaded: Callable[[Weight], None]) -> None:
        """Move weights into chunks, one at a time."""
        chunks = self._make_chunks(weights, unit_of)
        self._require_room(chunks)
        paged = [chunk for chunk in chunks if chunk.is_paged]
        homes = [Place.HOST if self.offloads else Place.DEVICE] * len(paged)
        if self.pager.auto:
            unknown = int(self.device.capacity * self.pager.auto.warmup_non_model_data_ratio)
            homes = self.pager.plan_homes(paged, unknown + self.device.model_bytes())
        home_of = dict(zip(paged, homes, strict=True))
        for chunk in chunks:
            chunk.allocate(home_of.get(chunk, Place.DEVICE))
            self.chunks.append(chunk)
            if chunk.is_paged:
                self.pager.add(chunk)
            for weight in chunk.weights:
                chunk.load(weight, weight.original)
                self.chunk_of[weight], weight.home, weight.is_paged = chunk, self, chunk.is_paged
                on_loaded(weight)

    def _make_chunks(self, weights: list[Weight], unit_of: Callable[[str], str]) -> list[Chunk]:
        groups: dict[tuple[Any, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            # Norms and biases are too small to be worth moving, so they share one chunk that stays on the device.
            unit = unit_of(weight.name) if len(weight.shape) > 1 else None
            groups[unit, weight.dtype, weight.is_trainable, weight.stages].append(weight)
        chunks, units = [], defaultdict[str, Unit](Unit)
        for (unit, *_), members in groups.items():
            stage = min(self.stage, 1) if unit is None else self.stage
            length = chunk_length(members, self.dp.size, is_alike=self.placement == "auto")
            is_paged = unit is not None and (stage == 3 or self.offloads)
            chunk = Chunk(members, length, stage, is_paged, self.dp, self.device)
            chunks.append(chunk)
            if chunk.is_paged:
                units[unit].chunks.append(chunk)
                self.unit_of[chunk] = units[unit]
        return chunks

    def _resting_bytes(self, chunks: list[Chunk]) -> int:
        sizes = [(Footprint.of(c.length, c.dtype.itemsize, c.is_trainable), c.stage) for c in chunks]
        return sum(sum(size.at_rest(stage, self.dp.size)) for size, stage in sizes)

    def _require_room(self, chunks: list[Chunk]) -> None:
        """Fail before any weight moves. Optimizer state is not counted, since evaluation and SGD have none."""
        staying = [chunk for chunk in chunks if not (chunk.is_paged and self.offloads)]
        needed = self.device.model_bytes() + sum(c.nbytes // (self.dp.size if c.stage == 3 else 1) for c in staying)
        units = {self.unit_of[chunk] for chunk in chunks if chunk.is_paged}
        largest = max((sum(c.nbytes + c.grad_nbytes for c in unit.chunks) for unit in units), default=0)
        self.device.require(needed + largest, "the weights that stay on the device and the largest layer")

    def require_room_to_train(self, has_moments: bool) -> None:
        if has_moments and not self.offloads:
            self.device.require(self._resting_bytes(self.chunks), "weights, gradients and optimizer state")

    def read(self, weight: Weight) -> torch.Tensor:
        chunk = self.chunk_of[weight]
        if chunk.is_paged:
            self.pager.visit(self.unit_of[chunk], needs_weights=True)
        return chunk.read(weight)

    def reserve(self, nbytes: int) -> None:
        """The running layer is about to take this much, which its batch's shape does not tell."""
        self.pager.reserve(nbytes)

    @contextmanager
    def gradient(self, weight: Weight) -> Iterator[tuple[torch.Tensor, bool]]:
        chunk = self.chunk_of[weight]
        if chunk.is_paged:
            self.pager.visit(self.unit_of[chunk], needs_weights=False)
            if chunk.grad.payload is None:
                self.pager.open_gradient(chunk)
        yield chunk.part(chunk.open_gradient(), weight), weight not in chunk.written
        chunk.written.add(weight)
        self.touched.add(weight)
        self.arrivals[chunk] += 1
        # A guess from the last pass, so that reduction overlaps with this one. A wrong guess costs a second flush.
        if self.arrivals[chunk] == self.expected.get(chunk, len(chunk.weights)) and self._flushes_now(chunk):
            self.pager.flush([chunk])

    def _flushes_now(self, chunk: Chunk) -> bool:
        return self.is_last_backward or chunk.stage >= 2 or (chunk.is_paged and self.placement == "cpu")

    def _serve_if(self, anyone_may_ask: bool, work: Work) -> None:
        if anyone_may_ask and self.dp.size > 1:
            self.lockstep.serve_the_others(work)

    def finish_forward(self) -> None:
        self._serve_if(self.stage == 3 or (self.placement == "auto" and self.is_accumulating), Work.FORWARD_DONE)

    def finish_backward(self) -> None:
        self.expected.update(self.arrivals)
        self.arrivals.clear()
        if due := [chunk for chunk in self.chunks if chunk.written and self._flushes_now(chunk)]:
            self.pager.flush(due)
        self._serve_if(self.is_last_backward or self.stage >= 2 or self.offloads, Work.BACKWARD_DONE)
        self.is_accumulating = True
        self.lockstep.finish_flushes()
        self.pager.rest()

    def finish_gradients(self) -> None:
        """After this, each chunk's total is the average over the dp ranks."""
        self.is_last_backward = True
        self.finish_backward()
        self.is_last_backward = False

    def clear_gradients(self) -> None:
        self.lockstep.finish_flushes()
        self.touched.clear()
        self.is_accumulating = False
        for chunk in self.chunks:
            chunk.clear_gradient()

    def before_update(self) -> None:
        for chunk in self.chunks:
            if chunk.is_trainable:
                chunk.drop_copy()
        if self.pager.auto:
            lasting = sum(chunk.bytes_to_update for chunk in self.chunks if chunk.home == Place.DEVICE)
            passing = max((chunk.bytes_to_update for chunk in self.chunks if chunk.home == Place.HOST), default=0)
            # The optimizer already holds views of the gradients, so their homes stay.
            self.pager.make_room(lasting + passing, can_flush=False, can_move_homes=False)
        self.device.synchronize()

    def after_update(self) -> None:
        self.pager.finish_cycle("training")
        for wait in [chunk.spread_update() for chunk in self.chunks if chunk.is_trainable]:
            wait()
        self.clear_gradients()
        self.pager.settle_homes(self._resting_bytes([chunk for chunk in self.chunks if not chunk.is_paged]))
