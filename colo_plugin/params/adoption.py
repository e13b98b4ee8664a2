"""Puts a model's parameters under management, and gives the script what stands for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.heap import trim_heap
from colo_plugin.params.parameter import ManagedParam, Owner, ParameterView, Reader, Storage
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.spec import ParamSpec
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor.colo_tensor import ColoParameter, ColoTensor
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.flat_shard import FlatShardParameter, Share
from colo_plugin.tensor.on_disk import OnDisk
from colo_plugin.tensor.transfer import drop_borrowed


def adopt(
    structure: ModelStructure,
    specs: Mapping[str, ParamSpec],
    context: PassContext,
    storage_of: Callable[[ParamSpec], Storage | None],
    reader_of: Callable[[nn.Module], Reader],
    patches: Patches,
) -> list[ManagedParam]:
    """One `ManagedParam` for each distinct parameter. No value moves yet."""
    owners: defaultdict[int, list[Owner]] = defaultdict(list)
    for module in structure.modules.values():
        for attribute, parameter in module._parameters.items():
            owners[id(parameter)].append((module, attribute))
    params = {
        id(parameter): ManagedParam(specs[name], parameter, owners[id(parameter)], context, storage_of(specs[name]))
        for name, parameter in structure.parameters.items()
    }
    for module in structure.modules.values():
        if own := {attribute: params[id(p)] for attribute, p in module._parameters.items() if p is not None}:
            patches.set(module, "_parameters", ParameterView(module._parameters, own, reader_of(module)))
    return list(params.values())


def publish(param: ManagedParam, mesh: ParallelMesh) -> None:
    """Give the modules their new parameter, and let go of the original's values."""
    spec, original = param.spec, param.original
    public: torch.Tensor
    if param.storage is None or spec.is_paged:
        public = _over_share(param, mesh)
    elif spec.split:
        public = ColoParameter.around(param.local(), param.layout, spec.is_trainable)
    elif isinstance(original, Deferred):
        public = nn.Parameter(param.local(), spec.is_trainable)
    else:
        original.data = param.local()
        public = original
    if isinstance(original, OnDisk):
        original.unmap()
    elif public is not original:
        original.data = original.new_empty(0)
    if spec.is_trainable and not isinstance(public, FlatShardParameter):
        public.register_post_accumulate_grad_hook(partial(_collect_gradient, param))
    param.public = public
    if spec.shape.numel() >= 2**18:
        trim_heap()
    for module, attribute in param.owners:
        module._parameters[attribute] = public


def _over_share(param: ManagedParam, mesh: ParallelMesh) -> FlatShardParameter:
    spec, storage, device = param.spec, param.storage, param.context.device

    def stored() -> tuple[int, int, torch.Tensor]:
        return storage.stored(param) if storage else (0, 0, torch.empty(0, dtype=spec.dtypes.stored, device=device))

    start, stop, _ = stored()
    is_owner = spec.is_owner(mesh.coordinates, spec.storage_axes)
    where = "is sharded or offloaded" if storage else "is on another pipeline stage"
    share = Share(param.layout, start, stop, is_owner, mesh.world, device, f"{spec.name} {where}")
    return FlatShardParameter(share, lambda: stored()[2], spec.dtypes.stored, device, spec.is_trainable)


def _collect_gradient(param: ManagedParam, parameter: torch.Tensor) -> None:
    """Take over a gradient that autograd itself delivered. Those are whole, and the same on every tp rank."""
    grad, parameter.grad = parameter.grad, None
    assert grad is not None
    grad = grad.to_local() if isinstance(grad, ColoTensor) else grad
    if param.spec.split:
        drop_borrowed(grad, param.layout)
    param.add_gradient(grad, 1 / param.context.tp.size if param.is_partial else 1.0)
