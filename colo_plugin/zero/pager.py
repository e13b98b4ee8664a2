"""Gathers or uploads each unit's chunks just before use, and reshards or evicts them as the policy says."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch

from colo_plugin.comm.group import Group
from colo_plugin.memory.device import Device, Place
from colo_plugin.memory.policy import (
    AutoTensorPlacementPolicy,
    TensorPlacementPolicy,
    TensorPlacementPolicyFactory,
    farthest_first,
)
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.memory.stats import MemStatsCollector
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.chunking import ChunkSpec, fit_on_device
from colo_plugin.zero.lockstep import Action, Collective, Lockstep, Remaining, Status, Turn
from colo_plugin.zero.peers import Need, Peers
from colo_plugin.zero.reductions import Reductions
from colo_plugin.zero.retention import Retention
from colo_plugin.zero.trace import AccessTrace, Size, Unit, Visit

MARGIN = 1.25  # on measured non-model memory: batches of one shape still differ in masks and routing
TRAINING = "training"
GENERATION = "generation"
MOST_RECORDED_PASSES = 1024  # in one step


def _make_policy(placement: str | None, collector: MemStatsCollector, tp: Group) -> TensorPlacementPolicy | None:
    if placement != "auto":
        return TensorPlacementPolicyFactory.create(placement)(collector) if placement else None
    # Evicting a gradient takes collectives over tp and dp, so the tp ranks must not disagree on it.
    return AutoTensorPlacementPolicy(collector, agree=lambda nbytes: tp.all_reduce_max([nbytes], "what to evict")[0])


class Pager:
    """Starts every all-gather and gradient reduction, after evicting enough to make room for it.

    One unit is current at a time, and its buffers cannot be evicted. Each kind of pass has a trace of its own, from
    which the next unit is prefetched.
    """

    def __init__(
        self,
        device: Device,
        context: PassContext,
        lockstep: Lockstep,
        peers: Peers,
        all_chunks: Sequence[Chunk],
        placement: str | None,
        on_period: Callable[[], None],
    ) -> None:
        self.device = device
        self.context = context
        self.lockstep = lockstep
        self.peers = peers
        self.all_chunks = all_chunks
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
        self._num_passes = 0  # of training, in this step
        self._held_weights: dict[Chunk, None] = {}  # gathered, or at least since `_reshard_idle` last looked
        self._has_evicted_gradients = False  # after the warm-up
        self._retention: Retention | None = None  # while generation keeps what it has gathered

    def add(self, chunk: Chunk) -> None:
        actions = [Action.REDUCE]
        if chunk.weights.is_sharded:
            actions += [Action.GATHER, Action.GATHER_UNCAST] if chunk.weights.is_cast else [Action.GATHER]
        self.lockstep.add(Collective(action, chunk.index) for action in actions)
        if chunk.spec.common.is_paged:
            self.chunks.append(chunk)
            self.by_recency[chunk] = None

    def begin(self, activity: Hashable, batch: Size | None = None) -> None:
        self.activity = activity
        self.trace = self.traces[activity]
        self._num_passes += activity == TRAINING
        if batch is not None:
            self.trace.batch = batch

    def finish_cycle(self, activity: Hashable) -> None:
        self.traces[activity].finish_cycle()
        self.collector.finish_step()
        if activity == TRAINING:
            self._num_passes = 0

    @contextmanager
    def generating(self, retains_weights: bool) -> Iterator[None]:
        """Keeps the weights that fit gathered between tokens, as `auto` does anyway. Each token is one trace cycle."""
        self.begin(GENERATION, self.trace.batch)
        if self.auto or not (retains_weights and self.chunks):
            yield
            return
        self.rest()
        units: Counter[str | None] = Counter()
        for chunk in self.chunks:
            units[chunk.spec.common.unit] += self._bytes_to_gather([chunk])
        self._retention = Retention(self.device, max(units.values()), MARGIN)
        try:
            yield
        finally:
            self.on_period()
            self._retention = None
            self.rest()
            self.device.release_cached_buffers()

    def start_token(self) -> None:
        if self.trace.seen:
            self.finish_cycle(GENERATION)
        if self._retention:
            self.on_period()
            self._retention.start_token()
            if self._keep_what_fits(self._retention, 0):
                self.device.release_cached_buffers()

    def _keep_what_fits(self, retention: Retention, demand: int) -> int:
        """Returns how many chunks it dropped. The tp ranks drop the same ones, so that their gathers stay alike."""
        held = farthest_first(self._held(can_reduce=False)[::-1], self.trace.uses, self.trace.position)
        excess = retention.excess(demand)
        count = 0
        while excess > 0 and count < len(held):
            excess -= held[count].nbytes
            count += 1
        (count,) = self.context.tp.all_reduce_max([count], "the weights that generation keeps")
        for tensor in held[:count]:
            tensor.evict()
        retention.restart()
        return count

    def _note_model_data(self) -> None:
        if self.auto:  # reading the memory in use is slow, and nothing else needs the forecast
            self.collector.note_model_data()

    def _status(self, remaining: Remaining, has_news: bool) -> Status:
        state = self.context.state
        is_backward = state.is_backward or state.is_last_backward
        is_training = self.activity == TRAINING
        is_warmup = bool(self.chunks) and not self.trace.known  # it does not prefetch, so its order differs
        kind = 0
        if (state.is_forward or is_backward) and not (is_warmup or state.is_probing):
            place_in_step = min(self._num_passes, MOST_RECORDED_PASSES)
            kind = 1 + 4 * place_in_step + (2 + state.is_last_backward if is_backward else is_training)
        return Status(remaining, kind, state.is_last_backward, state.is_forward and state.has_graph, has_news)

    def _request(
        self, wanted: Sequence[Collective], remaining: Remaining = Remaining.THIS_PASS, has_news: bool = True
    ) -> Status:
        """Start these collectives, and whichever the other ranks start before or with them."""
        need = Need.ZERO if wanted else Need.NOTHING
        while (agreed := self.peers.agree(need, "", wanted, self.lockstep.possible)).need in (Need.CP, Need.EP):
            pass
        return self._follow(agreed.collectives, wanted, self._status(remaining, has_news))

    def _follow(self, agreed: Sequence[Collective], wanted: Sequence[Collective], status: Status) -> Status:
        for turn in self.lockstep.turns(agreed, status):
            self._take(turn, wanted)
        return turn.status

    def barrier(self, need: Need, about: str) -> None:
        """Join the peers' ZeRO collectives until every rank of this exchange has arrived."""
        while (agreed := self.peers.agree(need, about, (), self.lockstep.possible)).need != need:
            if agreed.collectives:
                self._follow(agreed.collectives, (), self._status(Remaining.THIS_PASS, has_news=True))

    def _take(self, turn: Turn, wanted: Sequence[Collective]) -> None:
        for collective in turn.collectives:
            chunk = self.all_chunks[collective.chunk]
            if collective.action == Action.REDUCE:
                if chunk in self.reductions:
                    self.reductions.finish()
                if self.auto and (demand := chunk.gradient.bytes_to_reduce):
                    self.make_room(demand, can_reduce=False)
                self.reductions.start(chunk, chunk.gradient.reduce(bool(turn.status.is_last_backward)))
                continue
            weights = chunk.weights
            dtype = weights.gathered_dtype if collective.action == Action.GATHER else weights.dtype
            # The others' collectives may have taken the room made for this rank's.
            if self.auto and (weights.whole is None or weights.whole.dtype != dtype):
                self.make_room(weights.nbytes(dtype), can_reduce=False)
            if collective in wanted and weights.whole is None:
                weights.start_gather(dtype)
            else:
                weights.join_gather(dtype)

    def join_until_all_finish(self, remaining: Remaining, has_news: bool = True) -> Status:
        """Joins the other ranks' collectives until none has more left to do than `remaining`."""
        while (agreed := self._request((), remaining, has_news)).remaining > remaining:
            pass
        return agreed

    def reduce(self, chunks: Sequence[Chunk]) -> None:
        self._note_model_data()
        self._request([Collective(Action.REDUCE, chunk.index) for chunk in chunks])
        self._note_model_data()

    def evict_gradient(self, chunk: Chunk) -> None:
        self._has_evicted_gradients |= bool(self.trace.known)
        if chunk.gradient.working.payload is not None:
            self._request([Collective(Action.REDUCE, chunk.index)])
        self.reductions.finish()

    def will_evict(self, chunk: Chunk) -> bool:
        """Whether this complete gradient will soon be evicted. If so, reducing it now overlaps with the next layer."""
        if not (self.auto and self._has_evicted_gradients and chunk in self.by_recency):
            return False
        return not chunk.gradient.keeps_buffer and self.auto.excess(2 * chunk.gradient.nbytes, warmup=False) > 0

    def need_uncast(self, chunk: Chunk) -> None:
        """The next visit reads its weights in the stored dtype."""
        if chunk.weights.is_sharded and chunk not in self.trace.stay_uncast and not self.context.state.is_dry:
            # A gather that one tp rank asked for alone would leave the ranks waiting for each other.
            self.context.tp.require_all(f"reading the float32 weights of {chunk.spec.common.unit}")
        self.trace.note_uncast(chunk)
        if (whole := chunk.weights.whole) is not None and whole.dtype != chunk.weights.dtype:
            chunk.weights.reshard()

    def _dtype_of(self, chunk: Chunk) -> torch.dtype:
        return chunk.weights.dtype if chunk in self.trace.stay_uncast else chunk.weights.gathered_dtype

    def _bytes_to_gather(self, chunks: Sequence[Chunk]) -> int:
        return sum(chunk.weights.nbytes(self._dtype_of(chunk)) for chunk in chunks)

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
        if is_new and self.context.state.is_forward:
            self._spill_ahead(unit)

    def _start_period(self, unit: Unit) -> None:
        self._release()
        self.current = self.trace.advance(unit)
        for chunk in unit.chunks:
            self.by_recency[chunk] = self.by_recency.pop(chunk)
        if self.auto:
            self._finish_spilling()
            is_backward = is_in_autograd()
            self.collector.sample((self.activity, unit, is_backward))
            self.collector.growth = MARGIN * self.trace.growth(unit, is_backward)
        if self._retention is None:  # which reports once a token, since a layer of one token is so short
            self.on_period()

    def _spill_ahead(self, unit: Unit) -> None:
        """Starts to offload the activations that the next layer would evict, so the copy overlaps with this layer."""
        if self.auto and (spillable := self.device.spillable) and self.activity == TRAINING:
            demand = self._bytes_to_gather(unit.chunks) + 2 * spillable.input_bytes
            spillable.start_downloads(self.auto.excess(demand, warmup=not self.trace.known))

    def _finish_spilling(self) -> None:
        if self.device.spillable:
            with self.collector.spilling():
                self.device.spillable.finish_downloads()

    def _make_room_by_spilling(self, demand: int, is_warmup: bool) -> bool:
        """Activations are evicted before model data, since they need no collective and no CPU work."""
        assert self.auto is not None
        excess = self.auto.excess(demand, is_warmup)
        if excess > 0 and self.device.spillable:
            self.device.spillable.start_downloads(excess)
            self._finish_spilling()
            excess = self.auto.excess(demand, is_warmup)
        return excess <= 0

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
        if self._retention is None:
            self.make_room(self._bytes_to_gather(_missing(unit)))
        elif missing := _missing(unit) + _missing(self.trace.upcoming(unit)):
            self._keep_what_fits(self._retention, self._bytes_to_gather(missing))
        else:
            self._pin_current()
            return
        self._start_gathers(_missing(unit))
        # The prefetch is a separate request, so that this unit's chunks arrive first.
        early = _missing(self.trace.upcoming(unit))
        if early and self._make_room_to_prefetch(self._bytes_to_gather(early)):
            self._start_gathers(early)

    def _start_gathers(self, chunks: list[Chunk]) -> None:
        wanted = []
        for chunk in (chunk for chunk in chunks if chunk.weights.is_sharded):
            is_as_planned = self._dtype_of(chunk) == chunk.weights.gathered_dtype
            wanted.append(Collective(Action.GATHER if is_as_planned else Action.GATHER_UNCAST, chunk.index))
        if wanted:
            self._request(wanted)
        for chunk in chunks:
            self._held_weights[chunk] = None
            if not chunk.weights.is_sharded:
                chunk.weights.start_gather(self._dtype_of(chunk))
        self._pin_current()
        self._note_model_data()

    def _make_room_to_prefetch(self, demand: int) -> bool:
        """False if prefetching would leave no room for the gradient that the current unit is about to write."""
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
            if self._make_room_by_spilling(demand, is_warmup):
                return
            if self._make_room_behind_reduction(demand, is_warmup):
                return
            self.reductions.finish()
            if can_move_chunks:
                self._move_chunks_to_host(demand, is_warmup, can_reduce)
            while self.auto.evict_tensors(self._held(can_reduce), demand, is_warmup, trace.uses, trace.position):
                pass  # a reduction may itself take room, for the other ranks' requests
        elif can_reduce:
            if self.policy:
                self._pin_current()
                self.policy.evict_tensors([chunk.weights.gathered for chunk in self._held_weights])
            self._reshard_idle()
        self._note_model_data()

    def _make_room_behind_reduction(self, demand: int, is_warmup: bool) -> bool:
        """In backward, evicts idle weights first, since waiting for the newest reduction would stall the device."""
        assert self.auto is not None
        if is_warmup or not self.reductions.in_flight or not is_in_autograd():
            return False
        self.reductions.finish(leaving=1)
        upcoming = self.trace.upcoming(self.current.unit) if self.current else None
        prefetched = [chunk.weights.gathered for chunk in upcoming.chunks] if upcoming else []
        idle = [tensor for tensor in self._held(can_reduce=False) if tensor not in prefetched]
        if self.auto.excess(demand, warmup=False) > sum(tensor.nbytes for tensor in idle):
            return False
        self.auto.evict_tensors(idle, demand, False, self.trace.uses, self.trace.position)
        self._note_model_data()
        return True

    def drop_idle_weights(self) -> None:
        """For an allocation that failed despite the forecast. Without tp, one rank can do this with no collective."""
        for tensor in self._held(can_reduce=False):
            tensor.evict()
        if self.device.spillable:
            self.device.spillable.start_downloads(self.device.capacity)
            self._finish_spilling()

    def _reshard_idle(self) -> None:
        """A tied embedding stays gathered for the step, since the head needs it at the memory peak anyway."""
        self._pin_current()
        # A script's read on one tp rank would drop it there alone, and the peers' gathers must not differ.
        keeps_tied = self.activity == TRAINING and self.context.tp.size == 1
        for chunk in list(self._held_weights):
            is_kept = chunk.is_tied and keeps_tied
            if chunk.weights.gathered.state != TensorState.COMPUTE and not is_kept:
                chunk.weights.reshard()
                del self._held_weights[chunk]

    def _move_chunks_to_host(self, demand: int, is_warmup: bool, can_reduce: bool) -> None:
        """The last resort, when evicting every temporary buffer would not free enough."""
        assert self.auto is not None
        for chunk in reversed(self.chunks):
            if chunk.place == Place.DEVICE and not (self.current and chunk in self.current.unit.chunks):
                if self.auto.excess(demand, is_warmup) <= sum(tensor.nbytes for tensor in self._held(can_reduce)):
                    return
                chunk.move_to(Place.HOST)

    def rest(self) -> None:
        """Call it when no unit is running. It unpins the last one, and reshards unless the policy is `auto`."""
        self._note_model_data()
        self._release()
        if not self.auto:
            self.make_room(0)

    def match_tp_peers(self) -> None:
        """A script's read may have dropped weights on one tp rank alone, and the peers' gathers must not differ."""
        tp = self.context.tp
        if tp.size == 1:
            return
        if not self.auto:
            self.rest()
            return
        dropped = tp.all_reduce_max([chunk.weights.whole is None for chunk in self.chunks], "the weights held")
        for chunk in itertools.compress(self.chunks, dropped):
            chunk.weights.reshard()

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
