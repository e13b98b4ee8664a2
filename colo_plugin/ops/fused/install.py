"""Finds the modules of a model that a fused kernel can stand in for, and puts the kernels in."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import partial

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.config import Settings
from colo_plugin.ops.compiled import WORTH_COMPILING, Kernel, compiler_problem, warn_of_failure
from colo_plugin.ops.fused.cast_probe import only_cast
from colo_plugin.ops.fused.gate import FusedGate, GateMatch, IsWatched, Passes, match_gate
from colo_plugin.ops.fused.norm import FusedNorm, NormMatch, match_norm
from colo_plugin.ops.fused.probing import kind_of, probing
from colo_plugin.ops.fused.rotary import FusedRotary, match_rotary, rotary_candidates
from colo_plugin.params.module_view import params_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Prober
from colo_plugin.params.slots import Slot, replace_forward, wrap_forward


def start_kernels(settings: Settings, world: Group, device: torch.device) -> bool:
    """Whether to fuse. Every rank calls it and gets the same answer, since tp ranks must round alike."""
    if not settings.fuses(device.type == "cuda"):
        return False
    Kernel.smallest = 0 if settings.fused_kernels else WORTH_COMPILING
    problems = list(filter(None, world.all_gather_object(compiler_problem(device), "whether kernels compile")))
    if problems and world.index == 0:
        warn_of_failure(problems[0])
    return not problems


class Fusions:
    """The modules that a kernel can stand in for. They are probed on the host, before the model is sharded."""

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
        return +Counter({"norm": len(self.norms), "RoPE": len(self.rotaries), "gated activation": len(self.gates)})

    def apply(self, prober: Prober, is_watched: IsWatched, patches: Patches) -> None:
        """Every rank calls it, once the model is sharded."""
        held = [norm for norm in self.norms if all(param.storage is not None for param in params_of(norm).values())]
        norms = {module: FusedNorm(module, self.norms[module]) for module in held}
        for module, neighbours in self._narrowable(held, prober, is_watched).items():
            norms[module].can_narrow = partial(_is_unseen, is_watched, neighbours)
        for module, norm in norms.items():
            replace_forward(module, norm, patches)
        passes, structure = Passes(), prober.structure
        for name in structure.above_layers if self.gates else ():
            patches.wrap(structure.modules[name], "_call_impl", passes.call)
        for module, gate in self.gates.items():
            replace_forward(module, FusedGate(module, gate, is_watched, passes), patches)
        for module, rotary in self.rotaries:
            wrap_forward(module, Slot.FUSED, rotary.around, patches)

    def _narrowable(
        self, held: list[nn.Module], prober: Prober, is_watched: IsWatched
    ) -> dict[nn.Module, list[nn.Module]]:
        """The norms that may write autocast's dtype, each with the modules whose hooks would see the difference."""
        structure = prober.structure
        has_float32 = any(param.dtype == torch.float32 for norm in self.norms for param in params_of(norm).values())
        # Adapters cast their input back to float32.
        if not (prober.autocast_dtype and has_float32 and structure.sample) or structure.adapted:
            return {}
        # Gradient checkpointing hooks the embedding.
        others = (module for module in structure.modules.values() if module not in structure.embeddings)
        if prober.world.any(is_watched(others), "whether hooks would see a probe"):
            return {}
        neighbours: dict[nn.Module, list[nn.Module]] = {}
        for layer in itertools.chain(*structure.stacks.values()):
            _, *inner = layer.modules()
            neighbours |= dict.fromkeys(inner, inner)
        return {norm: neighbours[norm] for norm in only_cast([norm for norm in held if norm in neighbours], prober)}


def _is_unseen(is_watched: IsWatched, modules: list[nn.Module]) -> bool:
    return not is_watched(modules)


def _rotaries_of(kind: type[nn.Module]) -> list[FusedRotary]:
    found = ((namespace, name, match_rotary(namespace[name])) for namespace, name in rotary_candidates(kind))
    return [FusedRotary(namespace, name, match) for namespace, name, match in found if match]
