"""Brings each layer's chunks to the device just before use, and takes them away as the policy says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from colo_plugin.memory.device import Device, Place
from colo_plugin.memory.policy import AutoTensorPlacementPolicy, TensorPlacementPolicyFactory
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.memory.stats import MemStatsCollector
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.homes import Footprint, fit_on_device
from colo_plugin.zero.lockstep import Lockstep
from colo_plugin.zero.record import Record, Unit, Visit

MARGIN = 1.25  # on measured non-model memory: batches of one shape still differ in masks and routing


class Pager:
    def __init__(self, device: Device, lockstep: Lockstep, placement: str | None) -> None:
        self.device, self.lockstep, self.collector = device, lockstep, MemStatsCollector(device)
        self.policy = TensorPlacementPolicyFactory.create(placement)(self.collector) if placement else None
        self.auto = self.policy if isinstance(self.policy, AutoTensorPlacementPolicy) else None
        self.chunks: list[Chunk] = []  # the paged ones, in the order in which they get a home on the device
        self.by_recency: dict[Chunk, None] = {}
        self.records: defaultdict[Hashable, Record] = defaultdict(Record)
        self.activity: Hashable = "training"
        self.current: Visit | None = None
        self.on_period: Callable[[], None] = lambda: None
        lockstep.make_room = lambda nbytes: self.make_room(nbytes, can_flush=False)

    @property
    def record(self) -> Record:
        return self.records[self.activity]

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.by_recency[chunk] = None
        chunk.grad.release = lambda: self._flush_now(chunk)

    def _note_model_data(self) -> None:
        if self.auto:  # reading the memory in use is slow, and nothing else needs the forecast
            self.collector.note_model_data()

    def flush(self, chunks: list[Chunk]) -> None:
        self._note_model_data()
        self.lockstep.request(flush=chunks)
        self._note_model_data()

    def _flush_now(self, chunk: Chunk) -> None:
        if chunk.grad.payload is not None:
            self.lockstep.request(flush=[chunk])
        self.lockstep.finish_flushes()

    def expect_batch(self, activity: Hashable, num_tokens: int, length: int) -> None:
        self.activity = activity
        self.record.batch = (num_tokens, length)

    def visit(self, unit: Unit, needs_weights: bool) -> None:
        is_new = self.current is None or self.current.unit is not unit
        if self.current is None or is_new:
            self._release()
            self.current = self.record.advance(unit)
            for chunk in unit.chunks:
                self.by_recency[chunk] = self.by_recency.pop(chunk)
            if self.auto:
                is_backward = torch._C._current_graph_task_id() != -1
                self.collector.sample((self.activity, unit, is_backward))
                self.collector.growth = MARGIN * self.record.growth(unit, is_backward)
            self.on_period()
        if not needs_weights:
            self.current.writes = True
            if is_new:
                self.make_room(0)
        elif not self.current.reads or self._missing(unit):
            self.current.reads = True
            self._fetch(unit)

    def _pin_current(self) -> None:
        for tensor in self.current.tensors() if self.current else ():
            if tensor.payload is not None:
                tensor.trans_state(TensorState.COMPUTE)

    def _release(self) -> None:
        for tensor in self.current.tensors() if self.current else ():
            if tensor.state == TensorState.COMPUTE:
                tensor.trans_state(TensorState.HOLD)
        self.current = None

    def _missing(self, unit: Unit | None) -> list[Chunk]:
        return [chunk for chunk in (unit.chunks if unit else ()) if chunk.needs_copy and chunk.copy.payload is None]

    def _fetch(self, unit: Unit) -> None:
        self.make_room(sum(chunk.nbytes for chunk in self._missing(unit)))
        self._start_fetches(self._missing(unit))
        # Asked for apart, so that the wanted chunks arrive first.
        early = self._missing(self.record.upcoming(unit))
        if early and self._can_hold(sum(chunk.nbytes for chunk in early)):
            self._start_fetches(early)

    def _start_fetches(self, chunks: list[Chunk]) -> None:
        if sharded := [chunk for chunk in chunks if chunk.stage == 3]:
            self.lockstep.request(fetch=sharded)
        for chunk in chunks:
            if chunk.stage != 3:
                chunk.start_fetch()
        self._pin_current()
        self._note_model_data()

    def _can_hold(self, demand: int) -> bool:
        """Whether a prefetch leaves room for the gradient that the current layer is about to write."""
        if not self.auto:
            return True
        demand += sum(chunk.bytes_to_flush for chunk in self.record.writes_now())
        if self.auto.excess(demand, warmup=False) > sum(tensor.nbytes for tensor in self._held(can_flush=True)):
            return False
        self.make_room(demand)
        return True

    def open_gradient(self, chunk: Chunk) -> None:
        if self.auto and (demand := chunk.bytes_to_flush):  # the other policies would drop the prefetched layer
            self.make_room(demand)
        chunk.open_gradient()
        self._pin_current()
        self._note_model_data()

    def reserve(self, nbytes: int) -> None:
        if self.auto:
            self.collector.announce(nbytes)
            self.make_room(0)

    def _held(self, can_flush: bool) -> list[StatefulTensor]:
        """What may be evicted, the least recently used first."""
        self._pin_current()
        tensors: list[StatefulTensor] = []
        for chunk in self.by_recency:
            tensors += [chunk.grad, chunk.copy] if can_flush and not chunk.keeps_gradient else [chunk.copy]
        return [tensor for tensor in tensors if tensor.state == TensorState.HOLD]

    def make_room(self, demand: int, can_flush: bool = True, can_move_homes: bool = True) -> None:
        """`can_flush` is false inside a request, which cannot start another one."""
        record = self.record
        is_warmup = not record.known
        self._note_model_data()
        if self.auto:
            if self.auto.excess(demand, is_warmup) <= 0:
                return
            self.lockstep.finish_flushes()
            if can_move_homes:
                self._send_homes_away(demand, is_warmup, can_flush)
            while self.auto.evict_tensors(self._held(can_flush), demand, is_warmup, record.uses, record.position):
                pass  # a flush may itself take room, for the other ranks' wishes
        elif can_flush:
            if self.policy:
                self.policy.evict_tensors(self._held(can_flush=False))
            self._drop_gathered()
        self._note_model_data()

    def _drop_gathered(self) -> None:
        """A gathered chunk goes as soon as its layer is done.

        A tied embedding stays for the step: as the head it is there at the peak of memory anyway.
        """
        self._pin_current()
        for chunk in self.chunks:
            if chunk.copy.state == TensorState.HOLD and not (chunk.is_tied and self.activity == "training"):
                chunk.drop_copy()

    def _send_homes_away(self, demand: int, is_warmup: bool, can_flush: bool) -> None:
        """The last resort, when evicting all that is held would not do."""
        assert self.auto is not None
        for chunk in reversed(self.chunks):
            if chunk.home == Place.DEVICE and not (self.current and chunk in self.current.unit.chunks):
                if self.auto.excess(demand, is_warmup) <= sum(tensor.nbytes for tensor in self._held(can_flush)):
                    return
                chunk.move_home(Place.HOST)

    def rest(self) -> None:
        """No layer is running."""
        self._note_model_data()
        self._release()
        if not self.auto:
            self.make_room(0)

    def finish_cycle(self, activity: Hashable) -> None:
        self.records[activity].finish_cycle()
        self.collector.finish_step()

    def plan_homes(self, chunks: list[Chunk], taken: int) -> list[Place]:
        """Where `auto` would keep each chunk's optimizer state, when `taken` bytes go to other things."""
        assert self.auto is not None
        sizes = [Footprint.of(chunk.length, chunk.dtype.itemsize, chunk.is_trainable) for chunk in chunks]
        stage, room = max((chunk.stage for chunk in chunks), default=0), self.device.capacity - self.auto.agree(taken)
        return [
            Place.DEVICE if fits else Place.HOST for fits in fit_on_device(sizes, stage, self.lockstep.dp.size, room)
        ]

    def settle_homes(self, resident_bytes: int) -> None:
        """Between steps, with the peak of other memory known, move homes to where they fit."""
        if not self.auto:
            return
        homes = self.plan_homes(self.chunks, resident_bytes + int(self.collector.peak_non_model * MARGIN))
        moves = [(chunk, home) for chunk, home in zip(self.chunks, homes, strict=True) if chunk.home != home]
        for chunk in self.chunks if moves else ():
            chunk.drop_copy()
        for chunk, home in sorted(moves, key=lambda move: move[1] == Place.DEVICE):
            chunk.move_home(home)
