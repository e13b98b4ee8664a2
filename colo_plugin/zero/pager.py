"""Brings each layer's chunks to the device just before use, and takes them away as the policy says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from colo_plugin.memory.device import Device, Place
from colo_plugin.memory.policy import AutoTensorPlacementPolicy, TensorPlacementPolicyFactory
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.memory.stats import MemStatsCollector
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.homes import Footprint, fit_on_device
from colo_plugin.zero.lockstep import Lockstep

MARGIN = 1.1  # on the measured peak of other memory, when deciding what stays for good


@dataclass(eq=False)
class Unit:
    """The chunks that are fetched together."""

    chunks: list[Chunk] = field(default_factory=list)


@dataclass
class Record:
    """The order of use in one cycle: a training step, or one forward pass of evaluation."""

    known: list[Unit] = field(default_factory=list)  # from the last cycle; empty during warm-up
    seen: list[Unit] = field(default_factory=list)
    uses: list[list[StatefulTensor]] = field(default_factory=list)
    position: int = -1
    largest_batch: tuple[int, int] = (0, 0)  # tokens, and sequence length
    batch: tuple[int, int] = (0, 0)

    def advance(self, unit: Unit) -> Unit | None:
        """Note a use, and return the unit expected next."""
        self.seen.append(unit)
        later = range(self.position + 1, len(self.known))
        self.position = next((index for index in later if self.known[index] is unit), self.position)
        is_on_track = 0 <= self.position < len(self.known) - 1 and self.known[self.position] is unit
        return self.known[self.position + 1] if is_on_track else None

    def finish_cycle(self) -> None:
        self.known, self.seen, self.position = self.seen or self.known, [], -1
        self.uses = [[chunk.copy for chunk in unit.chunks] for unit in self.known]
        self.largest_batch = self.batch


class Pager:
    def __init__(self, device: Device, lockstep: Lockstep, placement: str | None) -> None:
        self.device, self.lockstep, self.collector = device, lockstep, MemStatsCollector(device)
        # Without `auto`, a gathered or copied chunk goes as soon as its layer is done.
        self.policy = TensorPlacementPolicyFactory.create("auto" if placement == "auto" else "cpu")(self.collector)
        self.auto = self.policy if isinstance(self.policy, AutoTensorPlacementPolicy) else None
        self.chunks: list[Chunk] = []  # the paged ones, in the order in which they get a home on the device
        self.by_recency: dict[Chunk, None] = {}
        self.records: defaultdict[Hashable, Record] = defaultdict(Record)
        self.activity: Hashable = "training"
        self.current: Unit | None = None
        self.has_weights = False
        self.on_period: Callable[[], None] = lambda: None
        lockstep.make_room = lambda nbytes: self.make_room(nbytes, can_flush=False)

    @property
    def record(self) -> Record:
        return self.records[self.activity]

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.by_recency[chunk] = None
        chunk.grad.release = lambda: self._flush_now(chunk)

    def _flush_now(self, chunk: Chunk) -> None:
        if chunk.grad.payload is not None:
            self.lockstep.request(flush=[chunk])
        self.lockstep.finish_flushes()

    def expect_batch(self, activity: Hashable, num_tokens: int, length: int) -> None:
        self.activity, record = activity, self.records[activity]
        record.batch = (max(record.batch[0], num_tokens), max(record.batch[1], length))
        if record.known:  # attention may grow with the square of the length
            tokens, longest = (now / max(was, 1) for now, was in zip(record.batch, record.largest_batch, strict=True))
            self.collector.growth = max(tokens * longest, 1.0)

    def visit(self, unit: Unit, needs_weights: bool) -> None:
        if unit is not self.current:
            self._release()
            self.current = unit
            for chunk in unit.chunks:
                self.by_recency[chunk] = self.by_recency.pop(chunk)
                self._pin(chunk.grad)
            self.collector.sample((self.activity, unit, torch._C._current_graph_task_id() != -1))
            self.on_period()
            if not needs_weights:
                self.make_room(0)
        if needs_weights and not self.has_weights:
            self.has_weights = True
            self._fetch(unit)

    def _pin(self, tensor: StatefulTensor) -> None:
        if tensor.payload is not None:
            tensor.trans_state(TensorState.COMPUTE)

    def _release(self) -> None:
        for chunk in self.current.chunks if self.current else ():
            for tensor in (chunk.copy, chunk.grad):
                if tensor.state == TensorState.COMPUTE:
                    tensor.trans_state(TensorState.HOLD)
        self.current, self.has_weights = None, False

    def _missing(self, unit: Unit | None) -> list[Chunk]:
        return [chunk for chunk in (unit.chunks if unit else ()) if chunk.needs_copy and chunk.copy.payload is None]

    def _fetch(self, unit: Unit) -> None:
        upcoming = self.record.advance(unit)
        for chunk in unit.chunks:
            self._pin(chunk.copy)
        demand = sum(chunk.nbytes for chunk in self._missing(unit))
        self.make_room(demand)
        early = self._missing(upcoming) if upcoming is not unit else []
        if early and self.auto:
            demand += sum(chunk.nbytes for chunk in early)
            early = early if self._can_hold(demand) else []
        wanted = self._missing(unit)
        for chunks in (wanted, early):  # apart, so that the wanted ones arrive first
            if sharded := [chunk for chunk in chunks if chunk.stage == 3]:
                self.lockstep.request(fetch=sharded)
            for chunk in chunks:
                if chunk.stage != 3:
                    chunk.start_fetch()
        for chunk in unit.chunks:
            self._pin(chunk.copy)
        self.collector.note_model_data()

    def _can_hold(self, demand: int) -> bool:
        assert self.auto is not None
        excess = self.auto.excess(demand, warmup=False)
        if excess > sum(tensor.nbytes for tensor in self._held(can_flush=True)):
            return False
        self.make_room(demand)
        return True

    def open_gradient(self, chunk: Chunk) -> None:
        if chunk.spare is None or chunk.has_total:
            self.make_room(chunk.grad_nbytes)
        chunk.open_gradient()
        self._pin(chunk.grad)
        self.collector.note_model_data()

    def _held(self, can_flush: bool) -> list[StatefulTensor]:
        """Gradients go first, the newest of them first: each is used once a microbatch, and weights twice."""
        flushable = [c.grad for c in reversed(self.by_recency) if not c.keeps_gradient and can_flush and self.auto]
        return [t for t in flushable + [c.copy for c in self.by_recency] if t.state == TensorState.HOLD]

    def make_room(self, demand: int, can_flush: bool = True) -> None:
        record = self.record
        is_warmup = not record.known
        self.collector.note_model_data()
        if self.auto and (excess := self.auto.excess(demand, is_warmup)) > 0:
            self.lockstep.finish_flushes()
            spare = sum(tensor.nbytes for tensor in self._held(can_flush))
            if excess > spare and can_flush:
                self._send_homes_away(demand - spare, is_warmup)
        if self.auto or can_flush:
            self.policy.evict_tensors(self._held(can_flush), demand, is_warmup, record.uses, record.position)
        self.collector.note_model_data()

    def _send_homes_away(self, demand: int, is_warmup: bool) -> None:
        assert self.auto is not None
        for chunk in reversed(self.chunks):
            if chunk.home == Place.DEVICE and not (self.current and chunk in self.current.chunks):
                if self.auto.excess(demand, is_warmup) <= 0:
                    return
                chunk.move_home(Place.HOST)
                demand -= chunk.grad.nbytes

    def rest(self) -> None:
        """No layer is running."""
        self.collector.note_model_data()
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
