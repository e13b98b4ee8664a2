"""Holds every weight and gradient of this rank. It is the only part of `zero` that the engine talks to."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch

from colo_plugin.comm.dims import GRADIENT
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.device import Device, Place
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.zero.capacity import Sized, require_room_on_host, require_room_to_load, resting_bytes
from colo_plugin.zero.casts import Casts
from colo_plugin.zero.chunk import Chunk
from colo_plugin.zero.chunking import ChunkSpec
from colo_plugin.zero.lending import Loans
from colo_plugin.zero.lockstep import Lockstep, Remaining
from colo_plugin.zero.pager import TRAINING, Pager
from colo_plugin.zero.param_slice import OptimizerState, ParamSlice
from colo_plugin.zero.peers import Need, Peers
from colo_plugin.zero.stored_weights import StoredWeights
from colo_plugin.zero.tied_gradients import TiedGradients
from colo_plugin.zero.trace import Unit


class _Writing(NamedTuple):
    """The context of one weight's gradient write. A class has less Python overhead than `contextmanager`."""

    target: tuple[torch.Tensor, bool]
    on_success: Callable[[], None]

    def __enter__(self) -> tuple[torch.Tensor, bool]:
        return self.target

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.on_success()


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
        self.retains_weights = True  # from one generated token to the next, as far as they fit
        self.touched: set[ManagedParam] = set()  # got a gradient in this step, on this rank
        self._chunks: list[Chunk] = []
        self._chunk_of: dict[ManagedParam, Chunk] = {}
        self.weights = StoredWeights(device, self._chunks, self._chunk_of)
        self._unit_of: dict[Chunk, Unit] = {}  # for paged chunks
        self._lockstep = Lockstep(mesh.group(*GRADIENT))
        peers = Peers(mesh.peers, mesh.cp.size, mesh.ep.size)
        self._pager = Pager(device, context, self._lockstep, peers, self._chunks, placement, on_period)
        self.tied = TiedGradients(mesh, self._chunks, self._pager, self.offloads)
        self._casts = Casts(device)
        if self._pager.auto and mesh.tp.size == 1:  # tp ranks that held different weights would evict differently
            device.on_shortage = self._pager.drop_idle_weights
        self._loans = Loans(self._read_flat)
        self._is_accumulating = False  # a backward pass has run in this step, on every rank
        self._arrivals: Counter[Chunk] = Counter()
        self._just_arrived: set[ManagedParam] = set()  # of one unit, since the last boundary
        self._expected: dict[Chunk, int] = {}  # as many as in the last pass; a wrong guess costs a second reduction
        self._full: list[Chunk] = []  # to reduce at the next boundary
        self._has_stepped = False  # and the chunks have not been placed anew since

    def add(
        self, specs: Sequence[ChunkSpec], params: Sequence[ManagedParam], on_loaded: Callable[[ManagedParam], None]
    ) -> dict[str, Unit]:
        """Move one model's weights into chunks, one at a time. Returns its paged units by name."""
        tp = self.mesh.tp
        # Under `auto` the tp ranks must evict alike, so their chunks are equally long.
        tp_indices = range(tp.size) if self._pager.auto else [tp.index]
        sized = [(spec, spec.length(tp_indices, self.mesh.ep.index)) for spec in specs]
        require_room_to_load(sized, self.device, self.offloads)
        if self.offloads:
            require_room_on_host([*_sized(self._chunks), *sized], self.device, self.placement, with_adam=False)
        by_name = {param.spec.name: param for param in params}
        units: defaultdict[str, Unit] = defaultdict(Unit)
        for (spec, length), place in zip(sized, self._first_places(sized), strict=True):
            members = [by_name[member.name] for member in spec.members]
            evict = self._pager.evict_gradient
            chunk = Chunk(len(self._chunks), spec, members, length, self.mesh, self.device, place, self.offloads, evict)
            self._chunks.append(chunk)
            self._pager.add(chunk)
            self.zero_stage = max(self.zero_stage, spec.common.zero_stage)
            if spec.common.is_paged:
                assert spec.common.unit is not None
                self._unit_of[chunk] = units[spec.common.unit]
                self._unit_of[chunk].chunks.append(chunk)
            for param in members:
                self._chunk_of[param] = chunk
                self.weights.load(param, param.public)
                on_loaded(param)
        return dict(units)

    def _first_places(self, sized: list[Sized]) -> list[Place]:
        paged = [(spec, length) for spec, length in sized if spec.common.is_paged]
        places = deque([Place.HOST if self.offloads else Place.DEVICE] * len(paged))
        if auto := self._pager.auto:
            unknown = int(self.device.capacity * auto.warmup_non_model_data_ratio)
            places = deque(self._pager.choose_places(paged, unknown + self.device.model_bytes()))
        return [places.popleft() if spec.common.is_paged else Place.DEVICE for spec, _ in sized]

    def require_room_for_moments(self) -> None:
        """Refuses a job whose Adam state would not fit. Every rank calls it."""
        if self.offloads:
            with self.mesh.world.failing_together("making room for the optimizer"):
                require_room_on_host(_sized(self._chunks), self.device, self.placement, with_adam=True)
        else:
            self.device.require(resting_bytes(_sized(self._chunks)), "weights, gradients and optimizer state")

    # Stored weights

    def stored(self, param: ManagedParam) -> tuple[int, int, torch.Tensor]:
        return self.weights.read(param)

    def place_of(self, param: ManagedParam) -> Place:
        return self._chunk_of[param].place if param in self._chunk_of else Place.DEVICE

    def before_write(self, param: ManagedParam) -> None:
        if param.spec.is_paged:
            weights = self._chunk_of[param].weights
            weights.finish_update()
            weights.is_cast_stale = True
            if not self.context.is_running:
                weights.reshard()
                self.device.synchronize()

    def thaw(self, param: ManagedParam) -> None:
        self._chunk_of[param].thaw()

    # Forward and backward

    def begin_forward(self, activity: Hashable | None, num_tokens: int, length: int) -> None:
        """Passes of one `activity` use the layers in one order. `None` is a training step."""
        self.weights.take_in_lent()
        self._casts.before_forward()
        self._pager.match_tp_peers()
        for chunk in self._unit_of:
            if (self.offloads or chunk.is_tied) and chunk.has_views:  # a script's edit through one is invisible
                chunk.weights.is_cast_stale = True
                if not self._pager.auto:
                    chunk.weights.reshard()
        self._pager.begin(activity or TRAINING, (num_tokens, length))

    def generating(self) -> AbstractContextManager[None]:
        """Inside one forward pass that runs the model for each token, after a call of `start_token`."""
        return self._pager.generating(self.retains_weights)

    def start_token(self) -> None:
        self._pager.start_token()

    def begin_backward(self) -> None:
        self._pager.begin(TRAINING)

    def enter(self, unit: Unit | None) -> None:
        """At a layer boundary, forward or backward: reduces the complete gradients, and gathers `unit` if paged."""
        self._just_arrived.clear()
        self._reduce_full()
        if unit:
            self._pager.visit(unit, needs_weights=True, is_boundary=True)

    def barrier(self, axis: str, about: str) -> None:
        """A barrier on the host, before a collective over "cp" or "ep". `about` must be equal on all its ranks."""
        self._pager.barrier(Need[axis.upper()], about)

    def lending(self, unit: Unit, may_save_weights: bool) -> AbstractContextManager[None]:
        """Inside it, the unit's weights are plain tensors. They are let go when the next unit is entered."""
        return self._loans.open(unit, may_save_weights)

    def read(self, param: ManagedParam) -> torch.Tensor:
        if param.displaced is not None:
            return param.displaced
        chunk = self._chunk_of[param]
        if chunk in self._unit_of:
            self._fetch_as_stored(chunk)
        return chunk.weights.read(param.spec.name)

    def read_as(self, param: ManagedParam, dtype: torch.dtype) -> torch.Tensor:
        chunk = self._chunk_of[param]
        if (unit := self._unit_of.get(chunk)) and dtype == chunk.weights.gathered_dtype:
            self._pager.visit(unit, needs_weights=True)
            values = chunk.weights.read(param.spec.name)
        else:
            values = self.read(param)
        if values.dtype == dtype:
            return values
        if unit or param.displaced is not None or dtype.itemsize >= values.itemsize:
            return values.to(dtype)
        return self._casts.read(param, values, dtype)

    def _fetch_as_stored(self, chunk: Chunk) -> None:
        if chunk.weights.is_cast:
            self._pager.need_uncast(chunk)
        self._pager.visit(self._unit_of[chunk], needs_weights=True)

    def _read_flat(self, chunk: Chunk) -> torch.Tensor:
        self._fetch_as_stored(chunk)
        return chunk.weights.read_flat()

    def lend(self, param: ManagedParam) -> torch.Tensor | None:
        unit = self._unit_of[self._chunk_of[param]]
        if not self._loans.allows(param, unit, is_recomputing=is_in_autograd()):
            return None
        return self._loans.note(param, unit, self.read(param))

    def reserve(self, nbytes: int) -> None:
        self._pager.reserve(nbytes)

    def gradient(self, param: ManagedParam) -> AbstractContextManager[tuple[torch.Tensor, bool]]:
        """Gives the gradient buffer to accumulate into, and whether it is still uninitialised."""
        chunk = self._chunk_of[param]
        bucket = chunk.gradient
        # Postponed weight gradients, and modules outside the layers, pass no boundary.
        if self._full and param.spec.unit not in (None, self._full[-1].spec.common.unit):
            self._reduce_full()
        if unit := self._unit_of.get(chunk):
            self._pager.visit(unit, needs_weights=False)
            if bucket.working.payload is None:
                self._pager.open_gradient(chunk)
        buffer = chunk.layout.view(bucket.open(), param.spec.name)
        return _Writing((buffer, param not in bucket.written), partial(self._note_written, chunk, param))

    def _note_written(self, chunk: Chunk, param: ManagedParam) -> None:
        chunk.gradient.written.add(param)
        self.touched.add(param)
        if param in self._just_arrived:  # another tile; their number follows the row's length
            return
        if self._just_arrived and next(iter(self._just_arrived)).spec.unit != param.spec.unit:
            self._just_arrived.clear()
        self._just_arrived.add(param)
        self._arrivals[chunk] += 1
        if self._arrivals[chunk] == self._expected.get(chunk, len(chunk.params)):
            self._full.append(chunk)

    def _is_due(self, chunk: Chunk) -> bool:
        """Whether its gradient is reduced in this pass, or goes on accumulating in place."""
        spec = chunk.spec.common
        leaves_device = spec.is_paged and self.placement == "cpu"
        return self.context.state.is_last_backward or spec.zero_stage >= 2 or leaves_device

    def _reduce_full(self) -> None:
        full, self._full = self._full, []
        written = (chunk for chunk in full if chunk.gradient.written)
        if due := [chunk for chunk in written if self._is_due(chunk) or self._pager.will_evict(chunk)]:
            self._pager.reduce(due)

    def _join_others_if(self, anyone_may_ask: bool, remaining: Remaining, has_news: bool = True) -> bool:
        """Returns whether any rank set `has_news`."""
        if anyone_may_ask and self._lockstep.group.size > 1:
            return bool(self._pager.join_until_all_finish(remaining, has_news).has_news)
        return has_news

    def finish_forward(self) -> None:
        may_evict_gradients = self.placement == "auto" and self._is_accumulating
        self._join_others_if(self.zero_stage == 3 or may_evict_gradients, Remaining.BACKWARD)

    def finish_inference(self) -> None:
        self._pager.rest()
        self._pager.finish_cycle(self._pager.activity)

    def finish_backward(self, has_news: bool = True) -> bool:
        """Returns whether any data-parallel rank set `has_news`. The all-reduce that ends the pass carries it."""
        is_last = self.context.state.is_last_backward
        self._expected.update(self._arrivals)
        self._arrivals.clear()
        self._just_arrived.clear()
        self._reduce_full()
        if due := [chunk for chunk in self._chunks if chunk.gradient.written and self._is_due(chunk)]:
            self._pager.reduce(due)
        has_news = self._join_others_if(is_last or self.zero_stage >= 2 or self.offloads, Remaining.NOTHING, has_news)
        self._is_accumulating = True
        if is_last or not self._pager.auto:  # `auto` finishes them when it needs their room
            self._pager.reductions.finish()
        self._pager.rest()
        return has_news

    # The step's gradient

    def finish_gradients(self, has_news: bool) -> bool:
        with self.context.using(is_last_backward=True):
            has_news = self.finish_backward(has_news)
        for chunk in self._chunks:  # those that only an earlier microbatch reached
            deque(chunk.gradient.average_over_replicas(), maxlen=0)
        return has_news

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
        """The slice's part of the gradient shard, which lacks whatever has yet to be reduced."""
        bucket = self._chunk_of[param_slice.param].gradient
        bucket.finish_update()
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
                    bucket.finish_update()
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

    def can_step_in_background(self, param: ManagedParam) -> bool:
        return self._chunk_of[param].can_step_in_background

    def before_update(self, working_bytes: int = 0) -> None:
        self._casts.before_update()
        trainable = self._trainable()
        for chunk in trainable:
            chunk.weights.reshard()
        if self._pager.auto:
            lasting = sum(chunk.optimizer.bytes_of_first_step for chunk in trainable if chunk.place == Place.DEVICE)
            on_host = (chunk.weights for chunk in trainable if chunk.place == Place.HOST)
            passing = max((each.stored.nbytes for each in on_host if not each.steps_all_it_stores), default=0)
            passing = max(passing, working_bytes)
            # The optimizer already holds views of the gradients, so the chunks stay where they are.
            self._pager.make_room(lasting + passing, can_reduce=False, can_move_chunks=False)
        self.device.synchronize()
        self.weights.take_edits()

    def count_optimizer_state(self) -> None:
        for chunk in self._chunks:
            chunk.optimizer.count_state()

    def after_update(self, steps: Mapping[ManagedParam, Callable[[], None]]) -> None:
        """`steps` are those that the optimizer has left to the background, where they follow the model's order."""
        self._pager.finish_cycle(TRAINING)
        self._publish(steps)
        self._has_stepped = True

    def publish_slices(self) -> None:
        """The optimizer has changed its slices between steps. Every rank calls it."""
        self._casts.before_update()
        self._publish({})

    def _publish(self, steps: Mapping[ManagedParam, Callable[[], None]]) -> None:
        self._casts.after_update()
        waits = []
        with self.device.all_cores():
            for chunk in self._trainable():
                waits.append(chunk.publish_update([steps[param] for param in chunk.params if param in steps]))
        for wait in waits:
            wait()

    def settle_places(self) -> None:
        """Moves chunks between host and device. Call it after a step, once the gradients are dropped."""
        if self._has_stepped:
            self._has_stepped = False
            resident = [chunk for chunk in self._chunks if chunk not in self._unit_of]
            with self.device.on_host():
                self._pager.settle_places(resting_bytes(_sized(resident)))


def _sized(chunks: Sequence[Chunk]) -> list[Sized]:
    return [(chunk.spec, chunk.layout.length) for chunk in chunks]
