"""Puts a model's parameters under management, and gives them back."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn

from colo_plugin.comm.dims import EXPERT_WEIGHTS, Axes
from colo_plugin.comm.group import Group
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.memory.heap import trim_heap
from colo_plugin.params.module_view import ParameterView, Reader
from colo_plugin.params.parameter import ManagedParam, Owner, Storage
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.public import LINK, NATIVE, Leaf, ShardedParameter, exchange, whole_class
from colo_plugin.params.spec import ParamSpec
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.flat_shard import Values
from colo_plugin.tensor.on_disk import OnDisk
from colo_plugin.tensor.share import Share
from colo_plugin.tensor.transfer import drop_borrowed, take


def adopt(
    structure: ModelStructure,
    specs: Mapping[str, ParamSpec],
    context: PassContext,
    storage_of: Callable[[ParamSpec], Storage | None],
    reader_of: Callable[[nn.Module], Reader],
    patches: Patches,
    ep: Group | None = None,
) -> list[ManagedParam]:
    """One `ManagedParam` for each distinct parameter. No value moves yet."""
    owners: defaultdict[int, list[Owner]] = defaultdict(list)
    for module in structure.modules.values():
        for attribute, parameter in module._parameters.items():
            owners[id(parameter)].append((module, attribute))
    params = {
        id(parameter): ManagedParam(specs[name], parameter, owners[id(parameter)], context, storage_of(specs[name]), ep)
        for name, parameter in structure.parameters.items()
    }
    for module in structure.modules.values():
        if own := {attribute: params[id(p)] for attribute, p in module._parameters.items() if p is not None}:
            patches.set(module, "_parameters", ParameterView(module._parameters, own, reader_of(module)))
    return list(params.values())


def share_of(param: ManagedParam, mesh: ParallelMesh, start: int, stop: int, sharded_over: Axes) -> Share:
    """Of its weights, or of its gradient and optimizer state."""
    spec, context = param.spec, param.context
    has_stages = mesh.pp.size > 1
    if mesh.dims.size(*sharded_over) > 1:
        group, coordinates, slicing = mesh.world, mesh.coordinates, param.slicing
    elif spec.experts:
        group, coordinates, slicing = mesh.group(*EXPERT_WEIGHTS), {"pp": mesh.pp.index, "tp": mesh.tp.index}, None
    else:
        group = mesh.weights if has_stages or spec.split else mesh.group()
        coordinates = {"pp": mesh.pp.index, "tp": mesh.tp.index * (group.size > 1)}
        slicing = None

    def can_communicate() -> bool:
        return not (has_stages and (context.state.is_scheduled or context.is_running))

    pp_stages = spec.pp_stages if has_stages else ()
    is_owner = spec.is_owner(coordinates, sharded_over)
    return Share(
        spec.name, param.layout, start, stop, pp_stages, slicing, is_owner, group, context.device, can_communicate
    )


def publish(param: ManagedParam, mesh: ParallelMesh) -> None:
    """Turn the script's parameter into one over the stored weights, and let go of its own values."""
    spec, public = param.spec, param.public
    # The same dicts, so that the script's handles still remove its hooks.
    param.hooks = _take_hooks(public, "_backward_hooks")
    param.post_accumulate_hooks = _take_hooks(public, "_post_accumulate_grad_hooks")
    # Under a pipeline, a norm takes every stage, so the one that holds the weight must know when it is asked for.
    if mesh.pp.size > 1 or spec.is_paged or spec.is_split:
        param.is_sharded = True
        _replace(public, _over_share(param, mesh))
    else:
        if isinstance(public, Deferred):
            _replace(public, nn.Parameter(param.local(), spec.is_trainable))
        public.grad = None
        public.data = param.local()
        public.__class__ = whole_class(type(public))
    if param.storage is not None and not spec.is_paged and not spec.is_split:
        values = param.local() if param.is_sharded else public.detach()  # with the same count of edits
        param.leaf = torch.Tensor._make_subclass(Leaf, values, spec.is_trainable)
        param.version = param.leaf._version
        _link(param.leaf, param)
    _link(public, param)
    if spec.shape.numel() >= 2**18:
        trim_heap()


def _take_hooks(parameter: torch.Tensor, name: str) -> OrderedDict[int, Callable[..., object]]:
    hooks = getattr(parameter, name)
    if hooks is not None:
        setattr(parameter, name, OrderedDict())
    return OrderedDict() if hooks is None else hooks


def _replace(parameter: torch.Tensor, new: torch.Tensor) -> None:
    if not isinstance(parameter, Deferred):
        vars(new).update(vars(parameter) | vars(new))
    exchange(parameter, new)
    if isinstance(old := new, OnDisk):
        old.unmap()
    elif not isinstance(old, Deferred):
        old.data = old.new_empty(0)  # a graph or a view may still refer to it


def _over_share(param: ManagedParam, mesh: ParallelMesh) -> ShardedParameter:
    spec, storage, device = param.spec, param.storage, param.context.device

    def stored() -> tuple[int, int, torch.Tensor]:
        return storage.stored(param) if storage else (0, 0, torch.empty(0, dtype=spec.dtypes.stored, device=device))

    start, stop, _ = stored()
    share = share_of(param, mesh, start, stop, spec.storage_axes)
    elements = Values(lambda: stored()[2], param.before_write)
    return ShardedParameter(share, elements, param.shape, spec.dtypes.stored, device, spec.is_trainable)


def _link(parameter: torch.Tensor, param: ManagedParam) -> None:
    vars(parameter)[LINK] = param
    if parameter.is_floating_point():  # frozen ones too, since they may be thawed
        hook = partial(_collect_gradient, weakref.ref(param))  # gc cannot see a cycle through a tensor's hooks
        parameter._post_accumulate_grad_hooks = OrderedDict({-1: hook})


def _collect_gradient(reference: weakref.ref[ManagedParam], parameter: torch.Tensor) -> None:
    """Take over a gradient that autograd itself delivered. Those are the same on every tp and ep rank."""
    param, grad = reference(), NATIVE["grad"].__get__(parameter)
    NATIVE["grad"].__set__(parameter, None)
    if param is None:
        return
    if param.storage is None:
        raise RuntimeError(f"{param.spec.name} got a gradient outside its pipeline stage. Use it in its own module.")
    param.follow_requires_grad()
    param.context.note_backward()
    if param.spec.is_split and grad.shape != param.local_shape:
        grad = take(grad, param.layout)
    if param.spec.split:
        grad = drop_borrowed(grad, param.tp_layout)
    param.add_gradient(grad, 1 / param.context.tp.size if param.is_partial else 1.0)


def release(param: ManagedParam, whole: torch.Tensor) -> None:
    """Make the script's parameter a plain one again, with these values and its own hooks."""
    public = param.public
    own = {key: value for key, value in vars(public).items() if key not in (LINK, "placed", "share", "elements")}
    param.leaf = None
    plain = torch.Tensor._make_subclass(param.kind, whole, public.requires_grad)
    vars(plain).update(own)
    exchange(public, plain)
    if param.hooks:
        public._backward_hooks = param.hooks
    if param.post_accumulate_hooks:
        public._post_accumulate_grad_hooks = param.post_accumulate_hooks
