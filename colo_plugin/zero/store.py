"""Holds every weight and gradient of this rank. It is the only part of `zero` that the engine talks to."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from colo_plugin.comm.dims import GRADIENT
from colo_plugin.comm.group import Group
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.device import Device, Kind, Place
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.chunking import ChunkSpec
from colo_plugin.zero.lending import Loans
from colo_plugin.zero.lockstep import Lockstep, Remaining, Request
from colo_plugin.zero.pager import TRAINING, Pager
from colo_plugin.zero.param_slice import OptimizerState, ParamSlice
from colo_plugin.zero.stored_weights import StoredWeights
from colo_plugin.zero.trace import Unit


class ParamStore:
    """Owns the chunks of all the models of a job.

    Gathers and reductions start at a unit's boundary, in `enter`. A weight that is used anywhere else is gathered on
    demand, in `read`. After `finish_gradients`, each slice's gradient is the average over the data-parallel ranks.
    """

    def __init__(
        self,
        device: Device,
        mesh: ParallelMesh,
        context: PassContext,
        placement: str | None,
        on_period: Callable[[], None],
    ) -> None:
        self.device = device
        self.mesh = mesh
        self.context = context
        self.placement = placement
        self.offloads = placement in ("cpu", "auto")
        self.zero_stage = 0  # the highest of any chunk
        self.touched: set[ManagedParam] = set()  # got a gradient in this step, on this rank
        self._chunks: list[Chunk] = []
        self._chunk_of: dict[ManagedParam, Chunk] = {}
        self.weights = StoredWeights(device, self._chunks, self._chunk_of)
        self._unit_of: dict[Chunk, Unit] = {}  # for paged chunks
        self._lockstep = Lockstep(mesh.group(*GRADIENT), self._chunks)
        self._pager = Pager(device, context, self._lockstep, placement, on_period)
        self._loans = Loans(self._read_flat)
        self._is_accumulating = False  # a backward pass has run in this step, on every rank
        self._arrivals: Counter[Chunk] = Counter()
        self._expected: dict[Chunk, int] = {}  # as many as in the last pass; a wrong guess costs a second reduction
        self._full: list[Chunk] = []  # to reduce at the next boundary
        self._has_stepped = False  # and the chunks have not been placed anew since

    def add(
        self, specs: Sequence[ChunkSpec], params: Sequence[ManagedParam], on_loaded: Callable[[ManagedParam], None]
    ) -> dict[str, Unit]:
        """Move one model's weights into chunks, one at a time. Returns its paged units by name."""
        tp = self.mesh.tp
        # Under `auto` the tp ranks must evict alike, so their chunks are equally long.
        sized = [(spec, spec.length(range(tp.size) if self._pager.auto else [tp.index])) for spec in specs]
        self._require_room_to_load(sized)
        by_name = {param.spec.name: param for param in params}
        units: defaultdict[str, Unit] = defaultdict(Unit)
        for (spec, length), place in zip(sized, self._first_places(sized), strict=True):
            members = [by_name[member.name] for member in spec.members]
            evict = self._pager.evict_gradient
            chunk = Chunk(spec, members, length, self.mesh, self.device, place, self.offloads, evict)
            self._chunks.append(chunk)
            self.zero_stage = max(self.zero_stage, spec.common.zero_stage)
            if spec.common.is_paged:
                assert spec.common.unit is not None
                self._unit_of[chunk] = units[spec.common.unit]
                self._unit_of[chunk].chunks.append(chunk)
                self._pager.add(chunk)
            for param in members:
                self._chunk_of[param] = chunk
                self.weights.load(param, param.public)
                on_loaded(param)
        return dict(units)

    def _first_places(self, sized: list[tuple[ChunkSpec, int]]) -> list[Place]:
        paged = [(spec, length) for spec, length in sized if spec.common.is_paged]
        places = deque([Place.HOST if self.offloads else Place.DEVICE] * len(paged))
        if auto := self._pager.auto:
            unknown = int(self.device.capacity * auto.warmup_non_model_data_ratio)
            places = deque(self._pager.choose_places(paged, unknown + self.device.model_bytes()))
        return [places.popleft() if spec.common.is_paged else Place.DEVICE for spec, _ in sized]

    def _require_room_to_load(self, sized: list[tuple[ChunkSpec, int]]) -> None:
        """Fail before any weight moves. Optimizer state is not counted, since evaluation and SGD have none."""
        needed = self.device.model_bytes()
        by_unit: Counter[str | None] = Counter()
        for spec, length in sized:
            if spec.common.is_paged:
                whole = spec.footprint(length)
                by_unit[spec.common.unit] += whole.weights + whole.gradient
            if not (spec.common.is_paged and self.offloads):
                needed += spec.at_rest(length).weights
        needed += max(by_unit.values(), default=0)
        self.device.require(needed, "the weights that stay on the device and the largest layer")

    def require_room_for_moments(self) -> None:
        if not self.offloads:
            self.device.require(_resting_bytes(self._chunks), "weights, gradients and optimizer state")

    # Stored weights

    def stored(self, param: ManagedParam) -> tuple[int, int, torch.Tensor]:
        return self.weights.read(param)

    def place_of(self, param: ManagedParam) -> Place:
        return self._chunk_of[param].place if param in self._chunk_of else Place.DEVICE

    def before_write(self, param: ManagedParam) -> None:
        if param.spec.is_paged and not self.context.is_running:
            self._chunk_of[param].weights.reshard()
            self.device.synchronize()

    def thaw(self, param: ManagedParam) -> None:
        self._chunk_of[param].thaw()

    # Forward and backward

    def begin_forward(self, activity: Hashable | None, num_tokens: int, length: int) -> None:
        """Passes of one `activity` use the layers in one order. `None` is a training step."""
        self.weights.take_in_lent()
        self._pager.begin(activity or TRAINING, (num_tokens, length))

    def begin_backward(self) -> None:
        self._pager.begin(TRAINING)

    def enter(self, unit: Unit | None) -> None:
        """A boundary, in either direction: reduce the gradients that are complete, and gather `unit` if it is paged."""
        self._reduce_full()
        if unit:
            self._pager.visit(unit, needs_weights=True, is_boundary=True)

    def lending(self, unit: Unit, may_save_weights: bool) -> AbstractContextManager[None]:
        """Inside it, the unit's weights are plain tensors. They are let go when the next unit is entered."""
        return self._loans.open(unit, may_save_weights)

    def read(self, param: ManagedParam) -> torch.Tensor:
        if param.displaced is not None:
            return param.displaced
        chunk = self._chunk_of[param]
        if unit := self._unit_of.get(chunk):
            self._pager.visit(unit, needs_weights=True)
        return chunk.weights.read(param.spec.name)

    def _read_flat(self, chunk: Chunk) -> torch.Tensor:
        self._pager.visit(self._unit_of[chunk], needs_weights=True)
        return chunk.weights.read_flat()

    def lend(self, param: ManagedParam) -> torch.Tensor | None:
        unit = self._unit_of[self._chunk_of[param]]
        if not self._loans.allows(param, unit, is_recomputing=is_in_autograd()):
            return None
        return self._loans.note(param, unit, self.read(param))

    def reserve(self, nbytes: int) -> None:
        self._pager.reserve(nbytes)

    @contextmanager
    def gradient(self, param: ManagedParam) -> Iterator[tuple[torch.Tensor, bool]]:
        chunk = self._chunk_of[param]
        bucket = chunk.gradient
        # Postponed weight gradients, and modules outside the layers, pass no boundary.
        if self._full and param.spec.unit not in (None, self._full[-1].spec.common.unit):
            self._reduce_full()
        if unit := self._unit_of.get(chunk):
            self._pager.visit(unit, needs_weights=False)
            if bucket.working.payload is None:
                self._pager.open_gradient(chunk)
        yield chunk.layout.view(bucket.open(), param.spec.name), param not in bucket.written
        bucket.written.add(param)
        self.touched.add(param)
        self._arrivals[chunk] += 1
        if self._arrivals[chunk] == self._expected.get(chunk, len(chunk.params)) and self._is_due(chunk):
            self._full.append(chunk)

    def _is_due(self, chunk: Chunk) -> bool:
        """Whether its gradient is reduced in this pass, or goes on accumulating in place."""
        spec = chunk.spec.common
        leaves_device = spec.is_paged and self.placement == "cpu"
        return self.context.state.is_last_backward or spec.zero_stage >= 2 or leaves_device

    def _reduce_full(self) -> None:
        full, self._full = self._full, []
        if due := [chunk for chunk in full if chunk.gradient.written]:
            self._pager.reduce(due)

    def _serve_if(self, anyone_may_ask: bool, remaining: Remaining) -> None:
        if anyone_may_ask and self._lockstep.group.size > 1:
            self._pager.serve_the_others(remaining)

    def finish_forward(self) -> None:
        may_evict_gradients = self.placement == "auto" and self._is_accumulating
        self._serve_if(self.zero_stage == 3 or may_evict_gradients, Remaining.BACKWARD)

    def finish_inference(self) -> None:
        self._pager.rest()
        self._pager.finish_cycle(self._pager.activity)

    def finish_backward(self) -> None:
        self._expected.update(self._arrivals)
        self._arrivals.clear()
        self._full.clear()
        if due := [chunk for chunk in self._chunks if chunk.gradient.written and self._is_due(chunk)]:
            self._pager.reduce(due)
        self._serve_if(self.context.state.is_last_backward or self.zero_stage >= 2 or self.offloads, Remaining.NOTHING)
        self._is_accumulating = True
        self._pager.reductions.finish()
        self._pager.rest()

    # The step's gradient

    def finish_gradients(self) -> None:
        with self.context.using(is_last_backward=True):
            self.finish_backward()
        for chunk in self._chunks:  # those that only an earlier microbatch reached
            deque(chunk.gradient.average_over_replicas(), maxlen=0)

    def _tied_chunks(self, learning: Collection[ManagedParam]) -> Iterator[tuple[Chunk, Group]]:
        for chunk in self._chunks:
            pp_stages = chunk.spec.common.pp_stages
            if len(pp_stages) > 1 and any(param in learning for param in chunk.params):
                group = self.mesh.across_stages(pp_stages)
                assert group is not None
                yield chunk, group

    def sum_across_stages(self, learning: Collection[ManagedParam]) -> None:
        """For weights that are tied across pipeline stages. `learning` got a gradient on any rank."""
        for chunk, group in self._tied_chunks(learning):
            bucket = chunk.gradient
            if not bucket.has_shard:
                with self.context.using(is_last_backward=True):
                    self._pager.request(Request(reduce=[chunk]))
                self._pager.reductions.finish()
            if self.offloads:
                self._pager.make_room(bucket.shard_nbytes)
            assert bucket.shard is not None
            if chunk.place == Place.DEVICE:
                group.all_reduce(bucket.shard).wait()
                continue
            on_device = self.device.moved_to(bucket.shard, Place.DEVICE, Kind.GRADIENTS)
            group.all_reduce(on_device).wait()
            self.device.copy(bucket.shard, on_device, Place.HOST)()

    def undo_sum_across_stages(self, learning: Collection[ManagedParam]) -> None:
        """Leave the sum on one stage, or the next would count it twice."""
        for chunk, group in self._tied_chunks(learning):
            if group.index and chunk.gradient.has_shard and chunk.gradient.shard is not None:
                with self.device.on_host():
                    chunk.gradient.shard.zero_()

    def slices(self) -> list[ParamSlice]:
        return [param_slice for chunk in self._chunks for param_slice in chunk.optimizer.slices.values()]

    def slice_of(self, param: ManagedParam) -> ParamSlice | None:
        return self._chunk_of[param].optimizer.slices.get(param) if param.storage is not None else None

    @property
    def has_gradients(self) -> bool:
        return self._is_accumulating or bool(self.touched)

    def is_unreduced(self, param: ManagedParam) -> bool:
        """Whether all of this rank's gradient for it is still in the buffer that backward writes to."""
        return not self._chunk_of[param].gradient.has_shard

    def unreduced_gradient(self, param: ManagedParam) -> torch.Tensor | None:
        chunk = self._chunk_of[param]
        return chunk.layout.view(chunk.gradient.open(), param.spec.name) if param in chunk.gradient.written else None

    def ensure_gradient(self, param: ManagedParam) -> None:
        """Give it a reduced gradient, of zeros if it has none. Every rank calls it."""
        if param.storage is not None:
            self.touched.add(param)
            with self.device.on_host():
                self._chunk_of[param].gradient.ensure_shard()

    def gradient_of(self, param_slice: ParamSlice) -> torch.Tensor | None:
        """As far as it has been reduced."""
        bucket = self._chunk_of[param_slice.param].gradient
        return param_slice.view(bucket.shard) if bucket.has_shard and bucket.shard is not None else None

    def drop_gradients(self, params: Collection[ManagedParam], lent: Collection[ManagedParam], is_final: bool) -> None:
        """The script may hold views of the gradients of `lent`. With `is_final`, `touched` is the same over dp."""
        self._pager.reductions.finish()
        self.touched.difference_update(params)
        with self.device.on_host():
            for chunk in self._chunks:
                bucket = chunk.gradient
                dropped = [param for param in chunk.params if param in params]
                if len(dropped) == len(chunk.params) or (is_final and self.touched.isdisjoint(chunk.params)):
                    bucket.clear()
                if any(param in lent for param in dropped):
                    bucket.abandon_buffers()
                bucket.written.difference_update(dropped)
                for param_slice in filter(None, map(chunk.optimizer.slices.get, dropped)) if bucket.has_shard else ():
                    assert bucket.shard is not None
                    param_slice.view(bucket.shard).zero_()

    def end_accumulation(self) -> None:
        """No parameter has a gradient any more."""
        self._full.clear()
        self._is_accumulating = False

    # The update

    def attach_optimizer(self, state: OptimizerState, params: Collection[ManagedParam]) -> None:
        for chunk in self._chunks:
            if any(param in params for param in chunk.params):
                chunk.optimizer.attach(state)

    def _trainable(self) -> list[Chunk]:
        return [chunk for chunk in self._chunks if chunk.spec.common.is_trainable]

    def before_update(self) -> None:
        trainable = self._trainable()
        for chunk in trainable:
            chunk.weights.reshard()
        if self._pager.auto:
            lasting = sum(chunk.optimizer.bytes_of_first_step for chunk in trainable if chunk.place == Place.DEVICE)
            gathered_after = [chunk for chunk in trainable if chunk.spec.common.zero_stage in (1, 2)]
            passing = max((chunk.weights.nbytes for chunk in gathered_after if chunk.place == Place.HOST), default=0)
            # The optimizer already holds views of the gradients, so the chunks stay where they are.
            self._pager.make_room(lasting + passing, can_reduce=False, can_move_chunks=False)
        self.device.synchronize()
        self.weights.take_edits()

    def count_optimizer_state(self) -> None:
        for chunk in self._chunks:
            chunk.optimizer.count_state()

    def after_update(self) -> None:
        self._pager.finish_cycle(TRAINING)
        for wait in [chunk.publish_update() for chunk in self._trainable()]:
            wait()
        self._has_stepped = True

    def settle_places(self) -> None:
        """After a step, once its gradients are dropped and need not move along."""
        if self._has_stepped:
            self._has_stepped = False
            resident = [chunk for chunk in self._chunks if chunk not in self._unit_of]
            with self.device.on_host():
                self._pager.settle_places(_resting_bytes(resident))


def _resting_bytes(chunks: Sequence[Chunk]) -> int:
    return sum(sum(chunk.spec.at_rest(chunk.layout.length)) for chunk in chunks)
