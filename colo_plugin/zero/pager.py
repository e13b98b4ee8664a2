"""Brings each unit's chunks to the device just before use, and takes them away as the policy says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from colo_plugin.comm.group import Group
from colo_plugin.memory.device import Device, Place
from colo_plugin.memory.policy import AutoTensorPlacementPolicy, TensorPlacementPolicy, TensorPlacementPolicyFactory
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.memory.stats import MemStatsCollector
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.chunking import ChunkSpec, fit_on_device
from colo_plugin.zero.lockstep import Lockstep, Reductions, Remaining, Request
from colo_plugin.zero.trace import AccessTrace, Unit, Visit

MARGIN = 1.25  # on measured non-model memory: batches of one shape still differ in masks and routing
TRAINING = "training"


def _make_policy(placement: str | None, collector: MemStatsCollector, tp: Group) -> TensorPlacementPolicy | None:
    if placement != "auto":
        return TensorPlacementPolicyFactory.create(placement)(collector) if placement else None
    # Evicting a gradient takes collectives over tp and dp, so the tp ranks must not disagree on it.
    return AutoTensorPlacementPolicy(collector, agree=lambda nbytes: tp.all_reduce_max([nbytes], "what to evict")[0])


class Pager:
    """Starts every gather and reduction, with room made for it first.

    One unit is current at a time, and its buffers cannot be evicted. Each kind of pass has a trace of its own, from
    which the next unit is prefetched.
    """

    def __init__(
        self,
        device: Device,
        context: PassContext,
        lockstep: Lockstep,
        placement: str | None,
        on_period: Callable[[], None],
    ) -> None:
        self.device = device
        self.context = context
        self.lockstep = lockstep
        self.on_period = on_period
        self.reductions = Reductions()
        self.collector = MemStatsCollector(device)
        self.policy = _make_policy(placement, self.collector, context.tp)
        self.auto = self.policy if isinstance(self.policy, AutoTensorPlacementPolicy) else None
        self.chunks: list[Chunk] = []  # the paged ones, in the order in which they get a place on the device
        self.by_recency: dict[Chunk, None] = {}
        self.traces: defaultdict[Hashable, AccessTrace] = defaultdict(AccessTrace)
        self.activity: Hashable = TRAINING
        self.trace = self.traces[TRAINING]
        self.current: Visit | None = None

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.by_recency[chunk] = None

    def begin(self, activity: Hashable, batch: tuple[int, int] | None = None) -> None:
        self.activity = activity
        self.trace = self.traces[activity]
        if batch is not None:
            self.trace.batch = batch

    def finish_cycle(self, activity: Hashable) -> None:
        self.traces[activity].finish_cycle()
        self.collector.finish_step()

    def _note_model_data(self) -> None:
        if self.auto:  # reading the memory in use is slow, and nothing else needs the forecast
            self.collector.note_model_data()

    def request(self, mine: Request) -> Request:
        """Start these collectives, and whichever the other ranks ask for."""
        agreed = self.lockstep.agree(replace(mine, is_last_backward=self.context.state.is_last_backward))
        for chunk in agreed.reduce:
            if chunk in self.reductions:
                self.reductions.finish()
            if demand := chunk.gradient.bytes_to_reduce:
                self.make_room(demand, can_reduce=False)
            self.reductions.start(chunk, chunk.gradient.reduce(agreed.is_last_backward))
        for chunk in agreed.gather:
            was_away = chunk.weights.whole is None
            if was_away:  # the others' requests may have taken the room made for this rank's
                self.make_room(chunk.weights.nbytes, can_reduce=False)
            chunk.weights.start_gather()
            if was_away and chunk not in mine.gather:
                chunk.weights.reshard()
        return agreed

    def serve_the_others(self, remaining: Remaining) -> None:
        while self.request(Request(remaining=remaining)).remaining > remaining:
            pass

    def reduce(self, chunks: Sequence[Chunk]) -> None:
        self._note_model_data()
        self.request(Request(reduce=chunks))
        self._note_model_data()

    def evict_gradient(self, chunk: Chunk) -> None:
        if chunk.gradient.working.payload is not None:
            self.request(Request(reduce=[chunk]))
        self.reductions.finish()

    def visit(self, unit: Unit, needs_weights: bool, is_boundary: bool = False) -> None:
        is_new = self.current is None or self.current.unit is not unit
        if is_new:
            self._start_period(unit)
        assert self.current is not None
        if self.current.is_idle and not is_boundary:
            self.current.is_idle = False
            self.trace.note_use(unit, is_in_autograd())
        if not needs_weights:
            self.current.writes = True
            if is_new:
                self.make_room(0)
        elif not self.current.reads or _missing(unit):
            self.current.reads = True
            self._gather(unit)

    def _start_period(self, unit: Unit) -> None:
        self._release()
        self.current = self.trace.advance(unit)
        for chunk in unit.chunks:
            self.by_recency[chunk] = self.by_recency.pop(chunk)
        if self.auto:
            is_backward = is_in_autograd()
            self.collector.sample((self.activity, unit, is_backward))
            self.collector.growth = MARGIN * self.trace.growth(unit, is_backward)
        self.on_period()

    def _pin_current(self) -> None:
        for tensor in self.current.tensors() if self.current else ():
            if tensor.payload is not None:
                tensor.trans_state(TensorState.COMPUTE)

    def _release(self) -> None:
        if self.current and self.current.is_idle:  # a layer that skipped itself says nothing about its needs
            self.collector.discard_period()
        for tensor in self.current.tensors() if self.current else ():
            if tensor.state == TensorState.COMPUTE:
                tensor.trans_state(TensorState.HOLD)
        self.current = None

    def _gather(self, unit: Unit) -> None:
        self.make_room(sum(chunk.weights.nbytes for chunk in _missing(unit)))
        self._start_gathers(_missing(unit))
        # Asked for apart, so that the wanted chunks arrive first.
        early = _missing(self.trace.upcoming(unit))
        if early and self._make_room_to_prefetch(sum(chunk.weights.nbytes for chunk in early)):
            self._start_gathers(early)

    def _start_gathers(self, chunks: list[Chunk]) -> None:
        if sharded := [chunk for chunk in chunks if chunk.weights.is_sharded]:
            self.request(Request(gather=sharded))
        for chunk in chunks:
            if not chunk.weights.is_sharded:
                chunk.weights.start_gather()
        self._pin_current()
        self._note_model_data()

    def _make_room_to_prefetch(self, demand: int) -> bool:
        """False if that would leave none for the gradient that the current unit is about to write."""
        if not self.auto:
            return True
        demand += sum(chunk.gradient.bytes_to_reduce for chunk in self.trace.writes_now())
        if self.auto.excess(demand, warmup=False) > sum(tensor.nbytes for tensor in self._held(can_reduce=True)):
            return False
        self.make_room(demand)
        return True

    def open_gradient(self, chunk: Chunk) -> None:
        # The other policies would drop the prefetched unit.
        if self.auto and (demand := chunk.gradient.bytes_to_reduce):
            self.make_room(demand)
        chunk.gradient.open()
        self._pin_current()
        self._note_model_data()

    def reserve(self, nbytes: int) -> None:
        if self.auto:
            self.collector.announce(nbytes)
            self.make_room(0)

    def _held(self, can_reduce: bool) -> list[StatefulTensor]:
        """What may be evicted, the least recently used first."""
        self._pin_current()
        tensors: list[StatefulTensor] = []
        for chunk in self.by_recency:
            if can_reduce and not chunk.gradient.keeps_buffer:
                tensors.append(chunk.gradient.working)
            tensors.append(chunk.weights.gathered)
        return [tensor for tensor in tensors if tensor.state == TensorState.HOLD]

    def make_room(self, demand: int, can_reduce: bool = True, can_move_chunks: bool = True) -> None:
        """`can_reduce` is false inside a request, which cannot start another one."""
        trace = self.trace
        is_warmup = not trace.known
        self._note_model_data()
        if self.auto:
            if self.auto.excess(demand, is_warmup) <= 0:
                return
            self.reductions.finish()
            if can_move_chunks:
                self._move_chunks_to_host(demand, is_warmup, can_reduce)
            while self.auto.evict_tensors(self._held(can_reduce), demand, is_warmup, trace.uses, trace.position):
                pass  # a reduction may itself take room, for the other ranks' requests
        elif can_reduce:
            if self.policy:
                self.policy.evict_tensors(self._held(can_reduce=False))
            self._reshard_idle()
        self._note_model_data()

    def _reshard_idle(self) -> None:
        """A tied embedding stays for the step: as the head it is there at the peak of memory anyway."""
        self._pin_current()
        for chunk in self.chunks:
            if chunk.weights.gathered.state == TensorState.HOLD and not (chunk.is_tied and self.activity == TRAINING):
                chunk.weights.reshard()

    def _move_chunks_to_host(self, demand: int, is_warmup: bool, can_reduce: bool) -> None:
        """The last resort, when evicting all that is held would not do."""
        assert self.auto is not None
        for chunk in reversed(self.chunks):
            if chunk.place == Place.DEVICE and not (self.current and chunk in self.current.unit.chunks):
                if self.auto.excess(demand, is_warmup) <= sum(tensor.nbytes for tensor in self._held(can_reduce)):
                    return
                chunk.move_to(Place.HOST)

    def rest(self) -> None:
        """No unit is running."""
        self._note_model_data()
        self._release()
        if not self.auto:
            self.make_room(0)

    def choose_places(self, chunks: Sequence[tuple[ChunkSpec, int]], taken: int) -> list[Place]:
        """Where `auto` would keep chunks of these lengths, when `taken` bytes go to other things."""
        assert self.auto is not None
        room = self.device.capacity - self.auto.agree(taken)
        return [Place.DEVICE if fits else Place.HOST for fits in fit_on_device(chunks, room)]

    def settle_places(self, resident_bytes: int) -> None:
        """Between steps, with the peak of other memory known, move chunks to where they fit."""
        if not self.auto:
            return
        taken = resident_bytes + int(self.collector.peak_non_model * MARGIN)
        places = self.choose_places([(chunk.spec, chunk.layout.length) for chunk in self.chunks], taken)
        moves = [(chunk, place) for chunk, place in zip(self.chunks, places, strict=True) if chunk.place != place]
        for chunk in self.chunks if moves else ():
            chunk.weights.reshard()
        for chunk, place in sorted(moves, key=lambda move: move[1] == Place.DEVICE):
            chunk.move_to(place)


def _missing(unit: Unit | None) -> list[Chunk]:
    return [chunk for chunk in (unit.chunks if unit else ()) if chunk.weights.whole is None]
