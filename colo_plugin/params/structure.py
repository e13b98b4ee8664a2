"""What the lower layers know about a model, found from its structure alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from colo_plugin.params.four_bit import CODES, FORMAT, NESTED, SCALES, FourBitFormat, format_of, is_bnb_linear
from colo_plugin.params.patches import Patches

# Linear layers with a forward of their own, and whether each stores its weight as (in, out).
_OTHER_LINEARS = {"Conv1D": True, "FalconLinear": False}
_TOWER = re.compile("vision|visual|audio|image")


def is_linear(module: nn.Module) -> bool:
    is_known = type(module).forward is nn.Linear.forward or type(module).__name__ in _OTHER_LINEARS
    return (is_known or is_bnb_linear(module)) and "weight" in module._parameters and "forward" not in vars(module)


def is_transposed(linear: nn.Module) -> bool:
    return _OTHER_LINEARS.get(type(linear).__name__, False) and FORMAT not in vars(linear)


def weight_shape(linear: Any) -> torch.Size:
    """Of the matrix that it multiplies by, in however many bits that is held."""
    format = format_of(linear)
    return format.shape if format else linear.weight.shape


def shapes_within(module: nn.Module) -> dict[nn.Parameter, torch.Size]:
    """Of its parameters, with a 4-bit weight as the one matrix that it stands for."""
    shapes = {}
    for member in module.modules():
        format = format_of(member)
        for name, parameter in member.named_parameters(recurse=False):
            if format and name == CODES:
                shapes[parameter] = format.shape
            elif not (format and name in (SCALES, NESTED)):
                shapes[parameter] = parameter.shape
    return shapes


def count_elements(module: nn.Module) -> int:
    return sum(shape.numel() for shape in shapes_within(module).values())


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def lineage(name: str) -> list[str]:
    """The names of a module's ancestors, from the root down."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


@dataclass(eq=False)
class ModelStructure:
    """A model as it is before sharding. Plans are made from this alone, so it may be on the meta device."""

    root: nn.Module
    config: Any = None
    embeddings: list[nn.Module] = field(default_factory=list)  # tables indexed by token
    heads: list[nn.Module] = field(default_factory=list)  # linear layers onto the vocabulary
    styles: list[tuple[str, str]] = field(default_factory=list)  # (pattern, style); the first match wins
    # For a layer wrapped by low-rank adapters: the base layer, and the adapters' input and output halves.
    adapted: dict[nn.Module, tuple[nn.Module, list[nn.Module], list[nn.Module]]] = field(default_factory=dict)
    # For a module whose parameters themselves are adapted: the adapters, whose weights are read and never called.
    weight_adapters: dict[nn.Module, list[nn.Module]] = field(default_factory=dict)
    # Stacked experts, called as `module(hidden, top_k_index, top_k_weights)` with one row for each token.
    experts: list[nn.Module] = field(default_factory=list)
    # Changes that only the model's library calls for: once before it is sharded, and for the length of each probe.
    before_sharding: Callable[[Patches], None] = lambda patches: None
    before_probe: Callable[[Patches], None] = lambda patches: None
    sample: Callable[[int, torch.device], dict[str, Any]] | None = None  # inputs of a given length, for probes
    run_tower: Callable[[torch.device], None] | None = None  # on sample images, inside a probe's pass
    recorded: Callable[[], dict[str, list[Any]]] = dict  # what the running forward has collected from its layers
    is_encoder_decoder: bool = False
    # Attributes to set, as (owner, name, value), that swap half-precision kernels for ones that take float32.
    float32_kernels: list[tuple[object, str, object]] = field(default_factory=list)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return dict(self.root.named_modules())

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.root.named_parameters())

    @cached_property
    def uses(self) -> list[tuple[str, nn.Module, str]]:
        """(path, module, parameter's name) for each place that a parameter is in. A tied one has several."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [
            (path, module, names[id(parameter)])
            for path, module in self.root.named_modules(remove_duplicate=False)
            for parameter in module.parameters(recurse=False)
        ]

    @cached_property
    def linears(self) -> dict[nn.Module, str]:
        """Those that are called, and multiply by their weight as it is."""
        others = {module for base, adapters in self.weight_adapters.items() for module in (base, *adapters)}
        return {module: name for name, module in self.modules.items() if is_linear(module) and module not in others}

    @cached_property
    def four_bit(self) -> dict[nn.Parameter, FourBitFormat]:
        """The weights of the 4-bit linear layers."""
        return {linear.get_parameter(CODES): format for linear in self.linears if (format := format_of(linear))}

    @cached_property
    def stacks(self) -> dict[str, nn.ModuleList]:
        """The outermost lists of layers, the language model's first and then by size."""
        found: dict[str, nn.ModuleList] = {}
        for name, module in self.modules.items():
            is_stack = isinstance(module, nn.ModuleList) and any(list(layer.children()) for layer in module)
            if is_stack and not any(is_within(name, outer) for outer in found):
                found[name] = module  # type: ignore[assignment]
        return dict(sorted(found.items(), key=lambda item: (bool(_TOWER.search(item[0])), -count_elements(item[1]))))

    @cached_property
    def layers(self) -> list[nn.Module]:
        """The layers of the main stack."""
        return list(next(iter(self.stacks.values()), []))

    @cached_property
    def text_stacks(self) -> dict[str, nn.ModuleList]:
        """All but those of a vision or audio tower."""
        return {name: stack for name, stack in self.stacks.items() if not _TOWER.search(name)}

    @cached_property
    def above_layers(self) -> set[str]:
        """The names of the root and of the modules between it and a stack. A call of any of them may run layers."""
        return {"", *(name for stack in self.stacks for name in lineage(stack))}

    @cached_property
    def above_text_layers(self) -> set[str]:
        """Empty for a model with no such stack."""
        return {name for stack in self.text_stacks for name in lineage(stack)}

    @cached_property
    def width(self) -> int:
        """The hidden size: the commonest side of a linear layer."""
        sides = Counter(side for linear in self.linears for side in weight_shape(linear))
        return getattr(self.config, "hidden_size", None) or max(sides, key=sides.__getitem__, default=1)

    def unit_of(self, parameter_name: str) -> str:
        """The layer, or else the module, whose weights are gathered together with this one."""
        for stack in self.stacks:
            if is_within(parameter_name, stack):
                return f"{stack}.{parameter_name[len(stack) + 1 :].split('.')[0]}"
        return parameter_name.rpartition(".")[0]
