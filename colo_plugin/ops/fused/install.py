"""Finds the modules of a model that a fused kernel can stand in for, and puts the kernels in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.ops.compiled import compiler_problem, warn_of_failure
from colo_plugin.ops.fused.gate import FusedGate, GateMatch, IsWatched, match_gate
from colo_plugin.ops.fused.norm import FusedNorm, NormMatch, match_norm
from colo_plugin.ops.fused.probing import kind_of, probing
from colo_plugin.ops.fused.rotary import FusedRotary, match_rotary, rotary_candidates
from colo_plugin.params.module_view import params_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Slot, replace_forward, wrap_forward


def can_compile(world: Group, device: torch.device) -> bool:
    """Every rank calls it and gets the same answer, since tp ranks must round alike."""
    problems = list(filter(None, world.all_gather_object(compiler_problem(device), "whether kernels compile")))
    if problems and world.index == 0:
        warn_of_failure(problems[0])
    return not problems


class Fusions:
    """What the probes found in a model that is not yet sharded. They change nothing, and communicate nothing."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.norms: dict[nn.Module, NormMatch] = {}
        self.gates: dict[nn.Module, GateMatch] = {}
        self.rotaries: list[tuple[nn.Module, FusedRotary]] = []
        matches: dict[Hashable, NormMatch | GateMatch | None] = {}
        rotaries: dict[type, list[FusedRotary]] = {}
        with probing():
            for module in modules:
                if type(module).forward.__module__.startswith("torch."):  # its norms are one kernel already
                    continue
                if (kind := kind_of(module)) not in matches:
                    matches[kind] = match_norm(module) or match_gate(module)
                if isinstance(match := matches[kind], NormMatch):
                    self.norms[module] = match
                elif match:
                    self.gates[module] = match
                if type(module) not in rotaries:
                    rotaries[type(module)] = _rotaries_of(type(module))
                self.rotaries += [(module, rotary) for rotary in rotaries[type(module)]]

    def counts(self) -> Counter[str]:
        return +Counter({"norms": len(self.norms), "RoPE": len(self.rotaries), "gated activations": len(self.gates)})

    def narrow_norms(self, dtype: torch.dtype) -> None:
        """A float32 weight no longer widens the result for an input in `dtype`."""
        for match in self.norms.values():
            if (dtype, dtype) in match.dtypes:
                match.dtypes[dtype, torch.float32] = match.dtypes[dtype, dtype]

    def apply(self, is_watched: IsWatched, patches: Patches) -> None:
        for module, norm in self.norms.items():
            if all(param.storage is not None for param in params_of(module).values()):
                replace_forward(module, FusedNorm(module, norm), patches)
        for module, gate in self.gates.items():
            replace_forward(module, FusedGate(module, gate, is_watched), patches)
        for module, rotary in self.rotaries:
            wrap_forward(module, Slot.FUSED, rotary.around, patches)


def _rotaries_of(kind: type[nn.Module]) -> list[FusedRotary]:
    found = ((namespace, name, match_rotary(namespace[name])) for namespace, name in rotary_candidates(kind))
    return [FusedRotary(namespace, name, match) for namespace, name, match in found if match]
