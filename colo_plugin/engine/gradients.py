"""Turns each rank's accumulated gradients into the step's gradient: tied sums, the norm and clipping."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

import torch

from colo_plugin.comm.group import MAX, SUM, Group, world_rank
from colo_plugin.comm.topology import Topology
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.memory.device import Kind, Place
from colo_plugin.ops.weight import Weight
from colo_plugin.tensor.colo_tensor import ColoTensor
from colo_plugin.tensor.deferred import unreadable
from colo_plugin.tensor.transfer import borrowed_boxes
from colo_plugin.zero.chunk import Chunk, Piece
from colo_plugin.zero.store import ChunkStore

_SHARDED_GRADIENT = "This gradient is sharded. Clip it, or read its norm, with accelerator.clip_grad_norm_."


class Gradients:
    def __init__(self, store: ChunkStore, topology: Topology) -> None:
        self.store, self.topology = store, topology
        self.weights: list[Weight] = []  # the same list on every rank, other stages' weights included
        self.tied: dict[tuple[int, ...], Group | None] = {}
        self.loss_scale: LossScale | None = None
        self.touched: set[Weight] | None = None  # on any rank; `None` until the gradients are finished
        self.is_unscaled = False
        self._overflows: list[torch.Tensor] = []  # noted when unscaling, since clamping by value would hide them
        self._stand_ins: dict[Weight, torch.Tensor] = {}

    def add(self, weights: list[Weight]) -> None:
        self.weights += weights
        for stages in sorted({weight.stages for weight in weights if len(weight.stages) > 1}):
            self.tied[stages] = self.topology.across_stages(stages)
        if self.loss_scale is None and any(w.is_trainable and w.dtype == torch.float16 for w in weights):
            self.loss_scale = LossScale()

    def lookup(self, parameters: Iterable[torch.Tensor]) -> list[Weight]:
        known = {id(tensor): weight for weight in self.weights for tensor in (weight.original, weight.public)}
        known |= {id(piece.parameter): piece.weight for chunk in self.store.chunks for piece in chunk.pieces}
        try:
            return [known[id(parameter)] for parameter in parameters]
        except KeyError:
            raise ValueError(
                "A parameter does not belong to a prepared model. Add every parameter to the model first, and "
                "prepare the model before or together with its optimizer."
            ) from None

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self.loss_scale.scale if self.loss_scale else loss

    def _tied_chunks(self) -> Iterator[tuple[Chunk, Group]]:
        for chunk in self.store.chunks:
            if (group := self.tied.get(chunk.weights[0].stages)) and not self._is_untouched(chunk):
                yield chunk, group

    def _is_untouched(self, chunk: Chunk) -> bool:
        return not self.touched or self.touched.isdisjoint(chunk.weights)

    def finish(self) -> None:
        """Every rank calls it. A weight that got no gradient anywhere stays without one, as in torch."""
        if self.touched is not None:
            return
        store = self.store
        with store.device.computing():
            for weight in self.weights[:1]:
                weight.scope.run_overlapped()
            store.finish_gradients()
            flags = self.topology.world.largest([w in store.touched for w in self.weights], "which weights learn")
            self.touched = {weight for weight, flag in zip(self.weights, flags, strict=True) if flag}
            for chunk, group in self._tied_chunks():
                self._sum_across_stages(chunk, group)
        self._expose()

    def _sum_across_stages(self, chunk: Chunk, group: Group) -> None:
        device = self.store.device
        if not chunk.has_total:
            self.store.lockstep.request(flush=[chunk])
            self.store.lockstep.finish_flushes()
        if self.store.offloads:
            self.store.pager.make_room(chunk.own_length * chunk.step_dtype.itemsize)
        assert chunk.total is not None
        if chunk.home == Place.DEVICE:
            return group.all_reduce(chunk.total).wait()
        total = device.moved_to(chunk.total, Place.DEVICE, Kind.GRADIENTS)
        group.all_reduce(total).wait()
        device.copy(chunk.total, total, Place.HOST)()

    def _expose(self) -> None:
        """Fill in `.grad`, with a stand-in where a part could pass for the whole, as in torch's own clipping."""
        is_all_here = self.store.stage == 0 and self.topology.pp.size == 1 and not self.store.offloads
        for weight in self.touched or ():
            chunk = self.store.chunk_of.get(weight)
            if is_all_here and chunk and chunk.total is not None and chunk.total.dtype == weight.dtype:
                grad = chunk.part(chunk.total, weight)
                weight.public.grad = ColoTensor.wrap(grad, weight.layout) if weight.split else grad
                continue
            if weight not in self._stand_ins:
                public = weight.public
                self._stand_ins[weight] = unreadable(public.shape, public.dtype, public.device, _SHARDED_GRADIENT)
            weight.public.grad = self._stand_ins[weight]

    def reopen(self) -> None:
        """More microbatches follow."""
        if self.touched is None:
            return
        for chunk, group in self._tied_chunks():
            if group.index and chunk.total is not None and chunk.has_total:
                chunk.total.zero_()  # or the next sum would count it twice
        if self.loss_scale and self.is_unscaled:  # the next ones arrive scaled
            for chunk in self.store.chunks:
                if chunk.total is not None and chunk.has_total:
                    with self.store.device.on_host():
                        chunk.total.mul_(self.loss_scale.scale)
        self.is_unscaled = False
        for weight in self.touched:
            weight.public.grad = None
        self.touched = None

    def clear(self) -> None:
        self.store.clear_gradients()
        self.reopen()
        self._overflows.clear()

    def pieces(self, among: Collection[Weight] | None = None) -> list[tuple[Chunk, Piece, torch.Tensor]]:
        """This rank's share of the finished gradients, at their true scale."""
        self.finish()
        touched = self.touched or set()
        found = [
            (chunk, piece, piece.view(chunk.total))
            for chunk in self.store.chunks
            for piece in chunk.pieces
            if chunk.total is not None and piece.weight in touched
        ]
        if self.loss_scale and not self.is_unscaled:
            self.is_unscaled = True
            for device in {grad.device for *_, grad in found}:
                self._overflows.append(overflow := torch.zeros(1, device=device))
                inverse = torch.full((1,), 1 / self.loss_scale.scale, device=device)
                grads = [grad for *_, grad in found if grad.device == device]
                torch._amp_foreach_non_finite_check_and_unscale_(grads, overflow, inverse)
        return [entry for entry in found if among is None or entry[1].weight in among]

    def is_first_holder(self, chunk: Chunk, weight: Weight) -> bool:
        topology = self.topology
        is_first_replica = (chunk.stage or topology.dp.index == 0) and (weight.split or topology.tp.index == 0)
        return bool(is_first_replica) and weight.stages[0] == topology.pp.index

    def norm(self, among: Collection[Weight] | None = None, order: float = 2.0) -> torch.Tensor:
        """Counts each element once: every shard, but one copy of a replica, a shared KV head or a tied weight."""
        device = self.store.device.torch_device
        by_place: dict[Place, list[torch.Tensor]] = {}
        for chunk, piece, grad in self.pieces(among):
            if self.is_first_holder(chunk, piece.weight):
                by_place.setdefault(chunk.home, []).append(_without_borrowed(piece, grad))
        norms = [torch.stack(torch._foreach_norm(grads, order)).to(device) for grads in by_place.values()]
        norms += [overflow.masked_fill(overflow > 0, math.inf).to(device) for overflow in self._overflows]
        local = torch.linalg.vector_norm(torch.cat([*norms, torch.zeros(1, device=device)]), order).float()
        power = 1.0 if math.isinf(order) else order
        total = local.pow(power).view(1)
        self.topology.world.all_reduce(total, MAX if math.isinf(order) else SUM).wait()
        return total.pow(1 / power).view(())

    def clip(self, among: Collection[Weight] | None, max_norm: float, order: float) -> torch.Tensor:
        norm = self.norm(among, order)
        if not math.isinf(max_norm):
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            grads = [grad for *_, grad in self.pieces(among)]
            for device in {grad.device for grad in grads}:
                if device.type != "cpu" or factor.item() != 1:  # asking a GPU would stall it
                    torch._foreach_mul_([grad for grad in grads if grad.device == device], factor.to(device))
        return norm


def _without_borrowed(piece: Piece, grad: torch.Tensor) -> torch.Tensor:
    boxes = borrowed_boxes(piece.weight.layout, world_rank()) if piece.weight.split else []
    if not boxes:
        return grad
    is_own = torch.ones(piece.weight.local_shape, dtype=torch.bool, device=grad.device)
    for box in boxes:
        is_own[box] = False
    return grad.flatten() * is_own.flatten()[piece.start : piece.stop]
