"""LoRA on a parameter and not a layer: peft's `target_parameters`, which is how it adapts stacked experts.

peft adds the update through torch's `parametrize`, which takes the parameter out of its module for each call, and
needs it whole. Here the update is added to whatever the module reads: this rank's features and experts only.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from colo_plugin.expert_parallel.layers import own_experts_only
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor.layout import TensorLayout
from colo_plugin.tensor.transfer import take
from colo_plugin.tensor_parallel.scaling import ScaleGradient

Active = Sequence[tuple[Any, str]]  # peft's wrapper, and an adapter's name


def find_wrappers(model: nn.Module) -> dict[nn.Module, list[Any]]:
    """peft's wrappers, one a parameter, by the module that has those parameters."""
    found: defaultdict[nn.Module, list[Any]] = defaultdict(list)
    module: Any
    for module in model.modules():
        if type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "ParamWrapper":
            found[module.get_base_layer()].append(module)
    return dict(found)


def adapters_of(wrappers: Sequence[Any]) -> list[nn.Module]:
    return [half for wrapper in wrappers for half in (*wrapper.lora_A.values(), *wrapper.lora_B.values())]


def install(model: nn.Module, patches: Patches) -> None:
    """Call it before the regions are wrapped, since the update depends on how its region runs."""
    found = find_wrappers(model)
    layers = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")] if found else []
    layer_of = {member: layer for layer in layers for member in layer.modules()}  # the innermost
    for base, wrappers in found.items():
        adapted = _Adapted(base, layer_of.get(base))
        wrap_forward(base, Slot.TENSOR_PARALLEL, adapted.forward, patches)
        for wrapper in wrappers:
            patches.set(wrapper, "_activate_lora", partial(adapted.activate, wrapper))


class _Adapted:
    """A module with adapted parameters. peft's wrappers around it still decide which adapters are on."""

    def __init__(self, base: nn.Module, layer: nn.Module | None) -> None:
        self.base = base
        self.layer = layer
        self.active: Active = ()

    @contextmanager
    def activate(self, wrapper: Any, adapters: Sequence[str]) -> Iterator[None]:
        before = self.active
        self.active = [*before, *((wrapper, name) for name in adapters if name in wrapper.lora_A)]
        try:
            yield
        finally:
            self.active = before

    def forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(self._run, self.active, partial(forward, **kwargs))
        if self.active and self._would_pin_weights():
            return checkpoint(run, *args, use_reentrant=False)
        return run(*args)

    def _would_pin_weights(self) -> bool:
        """A graph that kept each layer's updated weights would hold on the device what ZeRO-3 or offloading moved."""
        is_recomputed = self.base.training and getattr(self.layer, "gradient_checkpointing", False)
        is_paged = any(p.spec.is_paged and not p.context.state.is_probing for p in params_of(self.base).values())
        return is_paged and torch.is_grad_enabled() and not is_recomputed

    def _run(self, active: Active, forward: Forward, /, *args: Any) -> Any:
        with Patches() as patches, own_experts_only(self.base, *args[:1]):  # recomputation may begin here
            for wrapper, adapter in active:
                patches.set(self.base, wrapper.parameter_name, self._updated(wrapper, adapter))
            return forward(*args)

    def _updated(self, wrapper: Any, adapter: str) -> torch.Tensor:
        weight = wrapper.get_param()
        param = params_of(self.base)[wrapper.parameter_name]
        if weight.dim() == 2:
            return weight + self._own_part(wrapper.get_delta_weight(adapter), param, dims=(0, 1))
        left, right, scale = wrapper.get_delta_factors(adapter)
        left = self._own_part(left, param, dims=(0, 1))
        right = self._own_part(right, param, dims=(0, 2))
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left, right, alpha=scale)

    def _own_part(self, factor: torch.Tensor, param: ManagedParam, dims: tuple[int, int]) -> torch.Tensor:
        """`factor` has these `dims` in common with the weight. Split experts' adapters are summed over tp."""
        if param.own_experts is not None:
            factor = factor[param.own_experts]
        experts = [p for p in params_of(self.base).values() if p.spec.split and len(p.spec.shape) == 3]
        if experts and experts[0].view is None:
            return ScaleGradient.apply(factor, 1 / param.context.tp.size)
        if param.view and param.spec.split and param.spec.split.dim in dims:
            return take(factor, TensorLayout(tuple(factor.shape), param.tp_layout.mesh, (param.spec.split,)))
        return factor * 0 if param.view and param.view.is_zeroed else factor
