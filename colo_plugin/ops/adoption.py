"""Puts a model's parameters under management, and its layers on the tuned path."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from colo_plugin.comm.group import world_rank
from colo_plugin.ops.anatomy import Anatomy
from colo_plugin.ops.embedding import read_table
from colo_plugin.ops.heap import trim_heap
from colo_plugin.ops.linear import LocalLinear
from colo_plugin.ops.logits import Head
from colo_plugin.ops.patches import Patches
from colo_plugin.ops.scope import Scope
from colo_plugin.ops.weight import ParameterView, Weight, weights_of
from colo_plugin.tensor.colo_tensor import ColoParameter, ColoTensor
from colo_plugin.tensor.deferred import Deferred, unreadable
from colo_plugin.tensor.layout import Shard
from colo_plugin.tensor.transfer import borrowed_boxes

HOW_TO_READ = "Call the module, or get a plain model with colo_plugin.gather_model(model) on every rank."


def adopt_weights(
    anatomy: Anatomy, splits: Mapping[nn.Parameter, Shard], scope: Scope, patches: Patches
) -> list[Weight]:
    """One `Weight` for each distinct parameter. No value moves yet."""
    weights: dict[int, Weight] = {}
    for prefix, module in anatomy.modules.items():
        view = ParameterView(module._parameters)
        for attribute, parameter in view.items():
            if parameter is not None:
                name = f"{prefix}.{attribute}".lstrip(".")
                weight = weights.setdefault(id(parameter), Weight(name, parameter, splits.get(parameter), scope))
                weight.owners.append((module, attribute))
                view.weights[attribute] = weight
        if view.weights:
            patches.set(module, "_parameters", view)
        if isinstance(module, nn.Embedding) and "weight" in view.weights:
            view.weights["weight"].reader = partial(read_table, view.weights["weight"])
    return list(weights.values())


def tune_linears(anatomy: Anatomy, patches: Patches) -> dict[nn.Module, LocalLinear]:
    linears = {module: LocalLinear(module) for module in anatomy.linears if weights_of(module)}
    for module, linear in linears.items():
        patches.set(module, "forward", Head(linear) if module in anatomy.heads else linear)
    return linears


def publish(weight: Weight) -> None:
    """Give the modules their new parameter, and let go of the original's values."""
    original, device = weight.original, weight.scope.device
    public: torch.Tensor
    if weight.home is None or weight.is_paged:
        where = "is on another pipeline stage" if weight.home is None else "is sharded or offloaded"
        stand_in = unreadable(weight.shape, weight.dtype, device, f"{weight.name} {where}. {HOW_TO_READ}")
        public = nn.Parameter(stand_in, weight.is_trainable)
    elif weight.split:
        public = ColoParameter.around(weight.local(), weight.layout, weight.is_trainable)
    elif isinstance(original, Deferred):
        public = nn.Parameter(weight.local(), weight.is_trainable)
    else:
        public, original.data = original, weight.local()
    if public is not original and not isinstance(original, Deferred):
        original.data = original.new_empty(0)
    elif isinstance(original, Deferred):
        vars(original).update(produce=None, mapped=None)  # unmaps the file
    if weight.is_trainable and not isinstance(public, Deferred):
        public.register_post_accumulate_grad_hook(partial(_collect_gradient, weight))
    weight.public = public
    if weight.shape.numel() >= 2**18:
        trim_heap()
    for module, attribute in weight.owners:
        module._parameters[attribute] = public


def _collect_gradient(weight: Weight, parameter: torch.Tensor) -> None:
    """Take over a gradient that autograd itself delivered. Those are whole, and the same on every tp rank."""
    grad, parameter.grad = parameter.grad, None
    assert grad is not None
    grad = grad.to_local() if isinstance(grad, ColoTensor) else grad
    if weight.split:
        for box in borrowed_boxes(weight.layout, world_rank()):
            grad[box] = 0
    weight.add_gradient(grad, 1 / weight.scope.tp.size if weight.is_partial else 1.0)
