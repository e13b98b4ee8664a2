"""Turns each rank's accumulated gradients into the step's gradient: tied sums, the norm and clipping."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import torch

from colo_plugin.comm.group import MAX, SUM, world_rank
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.engine.edits import check_edits, may_have_edits
from colo_plugin.engine.gradient_hooks import GradientHooks
from colo_plugin.engine.gradient_views import GradientViews
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.params.parameter import ManagedParam, managed_param_of
from colo_plugin.tensor.flat_shard import FlatShard
from colo_plugin.tensor.reductions import host_norm
from colo_plugin.tensor.transfer import borrowed_boxes
from colo_plugin.zero.chunking import slicings
from colo_plugin.zero.param_slice import ParamSlice
from colo_plugin.zero.store import ParamStore


class Gradients:
    """The gradient of all the job's models. It is open while microbatches add to it, and finished for the step.

    What a script drops or assigns between the two is only noted, so views that it holds keep their values.
    """

    def __init__(self, store: ParamStore, mesh: ParallelMesh, loss_scale: LossScale | None) -> None:
        self.store = store
        self.mesh = mesh
        self.loss_scale = loss_scale
        self.hides_scale = False  # for fp16 weights alone, stock has no loss scale
        self.hooks = GradientHooks(store, mesh, self._hidden_scale)
        self.params: list[ManagedParam] = []  # the same list on every rank, other stages' included
        self.touched: set[ManagedParam] | None = None  # on any rank; `None` until the gradients are finished
        self.is_unscaled = False
        self.assigned: dict[ManagedParam, torch.Tensor] = {}  # stands for this rank's slice of the reduced gradient
        self.lent: set[ManagedParam] = set()  # the script may hold a view of their gradients
        self.stepped: set[ManagedParam] = set()  # their gradients go before the next microbatch
        self.zeroed: set[ManagedParam] = set()  # they have a gradient of zeros even if they get no other
        self.never_zeroed: set[ManagedParam] = set()  # since their last step
        self._has_post_hooks = 0  # on any rank
        self._my_flags: list[bool] = []  # as the last step's gradient was finished, and their maximum over the ranks
        self._agreed_flags: list[int] = []
        self._dropped: set[ManagedParam] = set()
        self._overflows: list[torch.Tensor] = []  # noted when unscaling, since clamping by value would hide them

    def add(self, params: list[ManagedParam]) -> None:
        self.params += params
        views = GradientViews(self)
        keys = slicings([param.spec for param in params], self.mesh.dims, self.store.placement)
        for param in params:
            param.gradients = views
            param.slicing = keys[param.spec.name]
        trains_fp16 = any(p.spec.is_trainable and p.spec.dtypes.stored == torch.float16 for p in params)
        if self.loss_scale is None and trains_fp16:
            self.loss_scale = LossScale()
            self.hides_scale = True

    def find(self, parameter: torch.Tensor) -> ManagedParam | None:
        lent = (param for param in self.store.weights.lent if param.public is parameter)
        param = managed_param_of(parameter) or next(lent, None)
        return param if param is not None and param.context is self.store.context else None

    def sort(self, parameters: Iterable[torch.Tensor]) -> tuple[list[ManagedParam], list[torch.Tensor]]:
        """Splits them into managed parameters and others, such as a loss's temperature, which torch handles."""
        pairs = [(parameter, self.find(parameter)) for parameter in parameters]
        others = [parameter for parameter, param in pairs if param is None]
        is_plain = self.mesh.replica.size == 1 and not self.store.offloads and not self.loss_scale
        if any(map(managed_param_of, others)) or (others and not is_plain):
            raise ValueError(
                "A parameter does not belong to a prepared model. Add every parameter to the model first, and "
                "prepare the model before or together with its optimizer."
            )
        return [param for _, param in pairs if param is not None], others

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self.loss_scale.scale if self.loss_scale else loss

    def finish(self) -> None:
        """Every rank calls it. A weight that got no gradient anywhere stays without one, as in torch."""
        if self.touched is not None:
            return
        store = self.store
        with store.device.computing():
            store.context.run_overlapped()
            self.hooks.add_accumulated()
            mine = [param in store.touched for param in self.params]
            mine.append(may_have_edits(self.params))
            mine.append(any(param.post_accumulate_hooks for param in self.params))
            has_news = store.finish_gradients(has_news=mine != self._my_flags)
            if has_news or self.mesh.replica.size > 1:  # that told only of the data-parallel ranks
                self._my_flags = mine
                self._agreed_flags = self.mesh.world.all_reduce_max(mine, "which weights learn")
            *flags, was_edited, self._has_post_hooks = self._agreed_flags
            self.touched = {param for param, flag in zip(self.params, flags, strict=True) if flag}
            store.tied.sum_across_stages(self.touched)
        store.touched.update(param for param in self.touched if param.storage is not None)
        for param in self.zeroed:
            self.include(param)
        self.zeroed.clear()
        if was_edited:
            self.check_edits()

    def include(self, param: ManagedParam) -> None:
        """Give it a finished gradient, of zeros if it has none."""
        assert self.touched is not None
        self.touched.add(param)
        self._dropped.discard(param)
        self.store.ensure_gradient(param)

    def check_edits(self) -> None:
        check_edits(self.params, self.mesh)

    def reveal(self) -> None:
        """Before a script sees or sets a finished gradient."""
        if self.hides_scale and not self.is_unscaled:
            self.shards()

    def _hidden_scale(self) -> float:
        return self.loss_scale.scale if self.loss_scale and self.hides_scale else 1.0

    def reduced(self, param_slice: ParamSlice) -> torch.Tensor | None:
        param = param_slice.param
        if param not in (self.touched or ()):
            return None
        return self.assigned[param] if param in self.assigned else self.store.gradient_of(param_slice)

    def _reduced(self) -> list[tuple[ParamSlice, torch.Tensor]]:
        pairs = ((each, self.reduced(each)) for each in self.store.slices())
        return [(each, grad) for each, grad in pairs if grad is not None]

    def reopen(self) -> None:
        """Makes the finished gradients accumulate again, because more microbatches follow."""
        for param in self.params:
            param.follow_requires_grad()
        if self.touched is not None and self.stepped:
            self._drop(self.stepped)
        if self.touched is None:
            return
        store = self.store
        if self._has_post_hooks:
            self._hand_to_hooks(self.touched)
        store.drop_gradients(self._dropped | set(self.assigned), self.lent, is_final=False)
        with store.device.on_host():
            for param, grad in self.assigned.items():
                store.ensure_gradient(param)
                store.gradient_of(store.slice_of(param)).copy_(grad)  # type: ignore[arg-type, union-attr]
            self.assigned.clear()
            store.drop_gradients((), (), is_final=True)
            store.tied.undo_sum(self.touched)
            if self.loss_scale and self.is_unscaled:  # the next ones arrive scaled
                for _, grad in self._reduced():
                    grad.mul_(self.loss_scale.scale)
        self._become_open()

    def _hand_to_hooks(self, touched: set[ManagedParam]) -> None:
        """A post-accumulate hook is shown all that has accumulated, so what is already reduced goes back to it."""
        mine = [bool(param.post_accumulate_hooks) for param in self.params]
        flags = self.mesh.world.all_reduce_max(mine, "which parameters have post-accumulate hooks")
        self.reveal()
        scale = self.loss_scale.scale if self.loss_scale and self.is_unscaled else 1
        for param in (param for param, flag in zip(self.params, flags, strict=True) if flag and param in touched):
            grad = param.read_gradient()
            assert grad is not None
            with self.store.device.on_host():
                self.hooks.hold(param, (grad.whole() if isinstance(grad, FlatShard) else grad) * scale)
            touched.remove(param)
            self._dropped.add(param)
            self.assigned.pop(param, None)

    def _become_open(self) -> None:
        self.touched = None
        self.is_unscaled = False
        self._dropped = set()
        self.store.settle_places()

    def zero(self, params: Iterable[ManagedParam], set_to_none: bool = True) -> None:
        """As torch's `zero_grad`."""
        params = set(params)
        if not set_to_none and self.store.has_gradients:
            self.finish()
        kept = set() if set_to_none else params & (self.touched or self.zeroed)
        self.never_zeroed -= params
        self._drop(params)
        self.zeroed = self.zeroed - params | kept

    def _drop(self, params: set[ManagedParam]) -> None:
        self.hooks.drop(params)
        if params & self.stepped:
            self._overflows.clear()
        self.stepped = self.stepped - params
        for param in params & self.assigned.keys():
            del self.assigned[param]
        if self.touched is not None:
            self._dropped |= params & self.touched
            self.touched -= params
            if not self.touched:
                self.clear()
        elif all(param in params or not param.spec.is_trainable for param in self.params):
            self.clear()
        else:
            self.store.drop_gradients(params, self.lent, is_final=False)

    def clear(self) -> None:
        everything = set(self.params)
        self.hooks.drop(everything)
        self.store.drop_gradients(everything, self.lent, is_final=True)
        self.store.end_accumulation()
        for notes in (self.assigned, self.lent, self.stepped, self._overflows):
            notes.clear()
        self._become_open()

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
                norms.append(host_norm(on_host, order).float().view(1).to(device))
        norms += [overflow.masked_fill(overflow > 0, math.inf).to(device) for overflow in self._overflows]
        local = torch.linalg.vector_norm(torch.cat(norms), order).float()
        power = 1.0 if math.isinf(order) else order
        total = local.pow(power).view(1)
        self.mesh.world.all_reduce(total, MAX if math.isinf(order) else SUM).wait()
        return total.pow(1 / power).view(())

    def clip(self, parameters: Iterable[torch.Tensor], max_norm: float, order: float) -> torch.Tensor:
        params, others = self.sort(parameters)
        among = set(params)
        norm = self.norm(among, order)
        grads = [parameter.grad for parameter in others if parameter.grad is not None]
        if grads:
            norm = torch.nn.utils.get_total_norm([norm, *grads], order)
        if not math.isinf(max_norm):
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            grads += [grad for _, grad in self.shards(among)]
            for device in {grad.device for grad in grads}:
                if device.type != "cpu" or factor.item() != 1:  # asking a GPU would stall it
                    with self.store.device.all_cores():
                        torch._foreach_mul_([grad for grad in grads if grad.device == device], factor.to(device))
        return norm

    def clamp(self, parameters: Iterable[torch.Tensor], limit: float) -> None:
        params, others = self.sort(parameters)
        grads = [parameter.grad for parameter in others if parameter.grad is not None]
        with self.store.device.stepping():
            for grad in grads + [grad for _, grad in self.shards(set(params))]:
                grad.clamp_(-limit, limit)


def _without_borrowed(param_slice: ParamSlice, grad: torch.Tensor) -> torch.Tensor:
    param = param_slice.param
    boxes = borrowed_boxes(param.layout, world_rank()) if param.spec.split else []
    if not boxes:
        return grad
    is_own = torch.ones(param.local_shape, dtype=torch.bool, device=grad.device)
    for box in boxes:
        is_own[box] = False
    return grad.flatten() * is_own.flatten()[param_slice.start : param_slice.stop]
