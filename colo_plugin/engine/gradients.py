"""Turns each rank's accumulated gradients into the step's gradient: tied sums, the norm and clipping."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import torch

from colo_plugin.comm.group import MAX, SUM, world_rank
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.colo_tensor import ColoTensor
from colo_plugin.tensor.deferred import unreadable
from colo_plugin.tensor.transfer import borrowed_boxes
from colo_plugin.zero.param_slice import ParamSlice
from colo_plugin.zero.store import ParamStore

_SHARDED_GRADIENT = "This gradient is sharded. Clip it, or read its norm, with accelerator.clip_grad_norm_."
HOST_NORM_BLOCK = 2**14  # elements


class Gradients:
    """The gradient of all the job's models. It is open while microbatches add to it, and finished for the step."""

    def __init__(self, store: ParamStore, mesh: ParallelMesh, loss_scale: LossScale | None) -> None:
        self.store = store
        self.mesh = mesh
        self.loss_scale = loss_scale
        self.params: list[ManagedParam] = []  # the same list on every rank, other stages' included
        self.touched: set[ManagedParam] | None = None  # on any rank; `None` until the gradients are finished
        self.is_unscaled = False
        self._overflows: list[torch.Tensor] = []  # noted when unscaling, since clamping by value would hide them
        self._stand_ins: dict[ManagedParam, torch.Tensor] = {}

    def add(self, params: list[ManagedParam]) -> None:
        self.params += params
        trains_fp16 = any(p.spec.is_trainable and p.spec.dtypes.stored == torch.float16 for p in params)
        if self.loss_scale is None and trains_fp16:
            self.loss_scale = LossScale()

    def lookup(self, parameters: Iterable[torch.Tensor]) -> list[ManagedParam]:
        known = {id(tensor): param for param in self.params for tensor in (param.original, param.public)}
        known |= {id(each.stepped): each.param for each in self.store.slices()}
        try:
            return [known[id(parameter)] for parameter in parameters]
        except KeyError:
            raise ValueError(
                "A parameter does not belong to a prepared model. Add every parameter to the model first, and "
                "prepare the model before or together with its optimizer."
            ) from None

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self.loss_scale.scale if self.loss_scale else loss

    def finish(self) -> None:
        """Every rank calls it. A weight that got no gradient anywhere stays without one, as in torch."""
        if self.touched is not None:
            return
        store = self.store
        with store.device.computing():
            store.context.run_overlapped()
            store.finish_gradients()
            flags = self.mesh.world.all_reduce_max([p in store.touched for p in self.params], "which weights learn")
            self.touched = {param for param, flag in zip(self.params, flags, strict=True) if flag}
            store.sum_across_stages(self.touched)
        self._expose(self.touched)

    def _expose(self, touched: set[ManagedParam]) -> None:
        """Fill in `.grad`, with a stand-in where a part could pass for the whole, as in torch's own clipping."""
        is_all_here = self.store.zero_stage == 0 and self.mesh.pp.size == 1 and not self.store.offloads
        whole = {each.param: grad for each, grad in self._reduced()} if is_all_here else {}
        for param in touched:
            public, grad = param.public, whole.get(param)
            if grad is not None and grad.dtype == public.dtype:
                public.grad = ColoTensor.wrap(grad, param.layout) if param.spec.split else grad
                continue
            if param not in self._stand_ins:
                self._stand_ins[param] = unreadable(public.shape, public.dtype, public.device, _SHARDED_GRADIENT)
            public.grad = self._stand_ins[param]

    def _reduced(self) -> list[tuple[ParamSlice, torch.Tensor]]:
        pairs = ((each, self.store.gradient_of(each)) for each in self.store.slices())
        return [(each, grad) for each, grad in pairs if grad is not None and each.param in (self.touched or ())]

    def reopen(self) -> None:
        """More microbatches follow."""
        if self.touched is None:
            return
        self.store.undo_sum_across_stages(self.touched)
        if self.loss_scale and self.is_unscaled:  # the next ones arrive scaled
            with self.store.device.on_host():
                for _, grad in self._reduced():
                    grad.mul_(self.loss_scale.scale)
        self.is_unscaled = False
        for param in self.touched:
            param.public.grad = None
        self.touched = None

    def clear(self) -> None:
        self.store.clear_gradients()
        self.reopen()
        self._overflows.clear()

    def shards(self, among: Collection[ManagedParam] | None = None) -> list[tuple[ParamSlice, torch.Tensor]]:
        """This rank's share of the finished gradients, at their true scale."""
        self.finish()
        found = self._reduced()
        if self.loss_scale and not self.is_unscaled:
            self.is_unscaled = True
            for device in {grad.device for _, grad in found}:
                self._overflows.append(overflow := torch.zeros(1, device=device))
                inverse = torch.full((1,), 1 / self.loss_scale.scale, device=device)
                grads = [grad for _, grad in found if grad.device == device]
                torch._amp_foreach_non_finite_check_and_unscale_(grads, overflow, inverse)
        return [(each, grad) for each, grad in found if among is None or each.param in among]

    def is_owner(self, param: ManagedParam) -> bool:
        return param.spec.is_owner(self.mesh.coordinates, param.spec.shard_axes)

    def norm(self, among: Collection[ManagedParam] | None = None, order: float = 2.0) -> torch.Tensor:
        """Counts each element once: every shard, but one copy of a replica, a shared KV head or a tied weight."""
        device = self.store.device.torch_device
        shards = self.shards(among)
        with self.store.device.stepping():
            grads = [_without_borrowed(each, grad) for each, grad in shards if self.is_owner(each.param)]
            norms = [torch.zeros(1, device=device)]
            if on_gpu := [grad for grad in grads if not grad.is_cpu]:
                norms.append(torch.stack(torch._foreach_norm(on_gpu, order)))
            if on_host := [grad for grad in grads if grad.is_cpu]:
                norms.append(host_norm(on_host, order).view(1).to(device))
        norms += [overflow.masked_fill(overflow > 0, math.inf).to(device) for overflow in self._overflows]
        local = torch.linalg.vector_norm(torch.cat(norms), order).float()
        power = 1.0 if math.isinf(order) else order
        total = local.pow(power).view(1)
        self.mesh.world.all_reduce(total, MAX if math.isinf(order) else SUM).wait()
        return total.pow(1 / power).view(())

    def clip(self, among: Collection[ManagedParam] | None, max_norm: float, order: float) -> torch.Tensor:
        norm = self.norm(among, order)
        if not math.isinf(max_norm):
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            grads = [grad for _, grad in self.shards(among)]
            for device in {grad.device for grad in grads}:
                if device.type != "cpu" or factor.item() != 1:  # asking a GPU would stall it
                    torch._foreach_mul_([grad for grad in grads if grad.device == device], factor.to(device))
        return norm


def host_norm(tensors: list[torch.Tensor], order: float) -> torch.Tensor:
    """In blocks. The CPU kernel keeps one running sum, which in float32 loses 9% of an 8B model's head."""
    norms = []
    for tensor in tensors:
        flat = tensor.flatten()
        blocks, rest = flat.tensor_split([len(flat) - len(flat) % HOST_NORM_BLOCK])
        if len(blocks):
            norms.append(torch.linalg.vector_norm(blocks.view(-1, HOST_NORM_BLOCK), order, dim=1))
        if len(rest):
            norms.append(torch.linalg.vector_norm(rest, order).view(1))
    return torch.linalg.vector_norm(torch.cat(norms), order, dtype=torch.float64).float()


def _without_borrowed(param_slice: ParamSlice, grad: torch.Tensor) -> torch.Tensor:
    param = param_slice.param
    boxes = borrowed_boxes(param.layout, world_rank()) if param.spec.split else []
    if not boxes:
        return grad
    is_own = torch.ones(param.local_shape, dtype=torch.bool, device=grad.device)
    for box in boxes:
        is_own[box] = False
    return grad.flatten() * is_own.flatten()[param_slice.start : param_slice.stop]
