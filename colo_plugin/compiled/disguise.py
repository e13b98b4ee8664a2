"""Makes a layer look like plain torch modules for the length of one compiled call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from colo_plugin.compiled import stand_ins
from colo_plugin.compiled.substitutes import Substitutes
from colo_plugin.ops.four_bit import FourBitLinear
from colo_plugin.params.module_view import ParameterView, params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.slots import Forward, Slot, slots_of
from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor_parallel.region import Mode

Swap = tuple[dict[str, Any], str, Any]  # a module's attributes, a name, and its value
_PLACEHOLDER = "colo_placeholder_of"


class Untraceable(Exception):
    """The layer has to run uncompiled. The message says why."""


class Disguise:
    """The plugin's forwards give way to stand-ins, managed parameters to plain tensors, and hooks to a recording."""

    def __init__(self, layer: nn.Module, substitutes: Substitutes, collectors: Mapping[nn.Module, bool]) -> None:
        self.layer = layer
        self.substitutes = substitutes
        self.collectors = collectors
        modules = list(layer.modules())
        self.linears = [substitutes.linears[module] for module in modules if module in substitutes.linears]
        self.regions = [substitutes.regions[module] for module in modules if module in substitutes.regions]
        self.dropouts = [substitutes.dropouts[module] for module in modules if module in substitutes.dropouts]
        self.draws_on_shards = not substitutes.drawing.isdisjoint(modules)
        self.slots = [(slots, slots.chain) for slots in map(slots_of, modules) if slots]
        self.views = [(view, view.params) for m in modules if isinstance(view := m._parameters, ParameterView)]
        self.readers = [vars(m) for m in modules if params_of(m) and m not in substitutes.linears]
        self.recorded = [module for module, is_active in collectors.items() if is_active]
        self.recording = stand_ins.Recording()
        self.swaps: list[Swap] = [(vars(module), "_forward_hooks", OrderedDict()) for module in collectors]
        self.problem = ""
        for module in modules[1:]:
            self._add(module)
        self.forward = _innermost(layer)

    def _add(self, module: nn.Module) -> None:
        substitutes, slots = self.substitutes, slots_of(module)
        wrappers = list(substitutes.wrappers.get(module, ()))
        if slots and len(wrappers) != sum(slot <= Slot.COMPILE for slot, _ in slots.wrappers):
            self.problem = f"its {type(module).__name__} runs in a way that the plugin cannot trace"
        if module in self.recorded:
            wrappers.append(partial(stand_ins.Recording.run, self.recording, self.recorded.index(module)))
        if module in substitutes.linears:
            forward = self._add_linear(module)
        elif module in substitutes.dropouts:
            forward = partial(stand_ins.ShardDropout.run, substitutes.dropouts[module])
        elif slots or wrappers:
            forward = _innermost(module)
        else:
            return
        for wrapper in wrappers:
            forward = partial(wrapper, forward)
        # Dynamo ties a graph to the identity of an instance's forward, but of a method only to its function.
        self.swaps.append((vars(module), "forward", MethodType(stand_ins.unchanged, forward)))

    def _add_linear(self, module: nn.Module) -> Forward:
        linear, slots, params = self.substitutes.linears[module], slots_of(module), params_of(module)
        if (slots and slots.inner) or len(params) < 1 + bool(linear.local.bias):
            self.problem = "a linear layer's forward or weight was replaced"
        if isinstance(linear.local, FourBitLinear):
            self.problem = "its linear layers are 4-bit"
            return linear.local
        placeholders = {name: _placeholder(param) for name, param in params.items()}
        self.swaps.append((vars(module), "_parameters", dict(module._parameters.items()) | placeholders))
        return partial(stand_ins.Linear.run, linear)

    def is_current(self, collectors: Mapping[nn.Module, bool]) -> bool:
        """False once a forward, a parameter or a hook within the layer has changed."""
        return (
            collectors == self.collectors
            and all(slots.chain is chain for slots, chain in self.slots)
            and all(view.params is params for view, params in self.views)
        )

    def call(self, compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`compiled` takes the layer's forward and these arguments."""
        swaps = [*self.swaps, *self._prepare()]
        before = [(attributes, name, attributes.get(name)) for attributes, name, _ in swaps]
        _apply(swaps)
        try:
            output = compiled(self.forward, args, kwargs)
        finally:
            _apply(before)
        for index, recorded in self.recording.take():
            for hook in self.recorded[index]._forward_hooks.values():
                hook(self.recorded[index], (), recorded)
        return output

    def _prepare(self) -> list[Swap]:
        """Bring the stand-ins up to date, and read the weights that are inputs of the graph."""
        layer = self.layer
        if self.problem:
            raise Untraceable(self.problem)
        if layer.training and self.draws_on_shards:
            raise Untraceable("dropout on attention heads or features needs a random stream for each tp rank")
        if not all(region.runs_locally() or region.mode == Mode.GATHERED for region in self.regions):
            raise Untraceable("a hook in another layer makes its blocks run on whole tensors")
        self.substitutes.tokens.follow_layer()
        for linear in self.linears:
            linear.follow_requires_grad()
        for dropout in self.dropouts:
            dropout.draw_seed()
        is_saving = torch.is_grad_enabled() and not (layer.training and getattr(layer, "gradient_checkpointing", False))
        return [(attributes, "_parameters", _read(attributes["_parameters"], is_saving)) for attributes in self.readers]


def _innermost(module: nn.Module) -> Forward:
    slots = slots_of(module)
    return (slots.inner if slots else vars(module).get("forward")) or partial(stand_ins.own_forward, module)


def _apply(swaps: list[Swap]) -> None:
    for attributes, name, value in swaps:
        if value is None:
            del attributes[name]
        else:
            attributes[name] = value


def _placeholder(param: ManagedParam) -> Tensor:
    """For code that asks a linear layer's weight for its dtype or shape. No graph may compute with it."""
    with torch.inference_mode(False):
        tensor = torch.full((), torch.nan, dtype=param.dtype, device=param.context.device).expand(param.spec.shape)
    setattr(tensor, _PLACEHOLDER, param.spec.name)
    return tensor


def check_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
    for value in inputs:
        if name := getattr(value, _PLACEHOLDER, None):
            raise Untraceable(f"it computes with {name} itself, and does not call that linear layer")
    nodes = (node for part in graph.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes)
    if any(getattr(node.target, "__name__", "") in ("_get_data_attr", "set_") for node in nodes):
        raise Untraceable("it uses .data, through which it may edit a weight")


def _read(view: ParameterView, is_saving: bool) -> dict[str, Tensor | None]:
    """A paged weight is a view of its chunk, which autograd saves as a position."""
    weights = dict(view.items())
    for name, param in view.params.items():
        values = view[name]
        is_copy = isinstance(values, Deferred) and (param.spec.is_paged or values.shape != param.local_shape)
        if is_copy and values.dim() > 1 and is_saving:
            raise Untraceable(f"its graph would keep a whole copy of {param.spec.name}")
        weights[name] = _AsPlain.apply(values)
    return weights


class _AsPlain(torch.autograd.Function):
    """Unlike a view, its result does not lead dynamo back to a subclass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return realize(values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
