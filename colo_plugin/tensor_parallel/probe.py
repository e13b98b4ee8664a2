"""Proves, on a few tokens, that a region gives the same values and gradients when it runs locally."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import CommunicationError
from colo_plugin.ops.linear import LocalLinear
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Failure, Prober, first_tensor
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor.transfer import take
from colo_plugin.tensor_parallel.hooks import is_watched
from colo_plugin.tensor_parallel.leaks import LeakTracer
from colo_plugin.tensor_parallel.local_heads import PER_HEAD_ARGUMENTS
from colo_plugin.tensor_parallel.precision import COARSE_TOLERANCE, TOLERANCE, fresh, in_float32, is_close
from colo_plugin.tensor_parallel.region import Arguments, ExpertsRegion, LinearRegion, Mode, Region

_ABOUT = "the tensor-parallel probe"
_CASTS_AND_VIEWS = ("ToCopyBackward", "ViewBackward", "UnsafeViewBackward", "CloneBackward")


@dataclass(frozen=True)
class Verdict:
    """What the probe found. Nothing changes until it is applied."""

    modes: Mapping[Region, Mode]  # of those that a sample reached
    partial: frozenset[ManagedParam]  # replicated, and used inside a local region
    only_projecting: frozenset[Region] = frozenset()  # nothing but linear layers reads their input

    def __or__(self, other: Verdict) -> Verdict:
        modes = {**self.modes, **other.modes}
        return Verdict(modes, self.partial | other.partial, self.only_projecting | other.only_projecting)

    def apply(self, patches: Patches) -> None:
        for region, mode in self.modes.items():
            region.set_mode(mode)
            patches.on_undo(partial(region.set_mode, Mode.GATHERED))
        for region in self.only_projecting:
            patches.set(region, "only_projects_input", True)
        for param in self.partial:
            patches.set(param, "is_partial", True)


def choose_modes(regions: Sequence[Region], layers: Sequence[nn.Module], prober: Prober) -> Verdict:
    """Every rank calls it. The regions are left gathered."""
    modes: dict[Region, Mode] = {}
    passes = []
    only_projecting: set[Region] = set()
    for is_training in (True, False):
        with Patches() as patches:
            trials = _Trials(prober, modes, is_training)
            for region in regions:
                wrap_forward(region.module, Slot.PROBE, partial(trials.run, region), patches)
                patches.on_undo(partial(region.set_mode, Mode.GATHERED))
            if not isinstance(prober.run(is_training=is_training), Failure):
                passes.append(is_training)
            only_projecting = trials.only_projecting if is_training else only_projecting & trials.only_projecting
    # A value can also leave a region by a side door, such as keys shared between layers. Only the whole graph shows it.
    attention = [region for region in modes if isinstance(region, LinearRegion) and region.heads]
    for suspects in ([], attention, list(modes)):
        modes |= dict.fromkeys(suspects, Mode.GATHERED)
        inside = _trace_whole_graph(modes, layers, prober, passes)
        if not prober.world.any(inside is None, _ABOUT) and inside is not None:
            return Verdict(modes, frozenset(inside), frozenset(only_projecting))
    return Verdict(modes, frozenset())


def choose_tower_modes(regions: Sequence[Region], prober: Prober) -> Verdict:
    """For the regions that text does not reach. Every rank calls it, also on a stage that holds none."""
    structure = prober.structure
    if (run_tower := structure.run_tower) is None:
        return Verdict({}, frozenset())
    towers = [stack for name, stack in structure.stacks.items() if name not in structure.text_stacks]
    layers = [layer for stack in towers for layer in stack]
    members = {module for layer in layers for module in layer.modules()}
    is_here = any(region.module in members for region in regions)
    # Beside the text, since only a processor knows how many tokens an image takes.
    with structure.root.register_forward_pre_hook(lambda *_: run_tower(prober.context.device) if is_here else None):
        return choose_modes(regions, layers, prober)


def _trace_whole_graph(
    modes: Mapping[Region, Mode], layers: Sequence[nn.Module], prober: Prober, passes: list[bool]
) -> set[ManagedParam] | None:
    outputs: list[torch.Tensor] = []
    with Patches() as patches, prober.context.using(is_dry=True):
        Verdict(modes, frozenset()).apply(patches)
        for module in (*layers, *(region.module for region in modes)):
            hook = module.register_forward_hook(lambda _, __, output: outputs.append(first_tensor(output)))
            patches.on_undo(hook.remove)
        results = [prober.run(is_training=is_training, with_graph=True) for is_training in passes]
    has_run = True in passes and not any(isinstance(result, Failure) for result in results)
    return params_inside(outputs) if has_run else None


def params_inside(outputs: Iterable[torch.Tensor], inputs: Sequence[torch.Tensor] = ()) -> set[ManagedParam] | None:
    """The parameters whose gradients are partial; `None` if the graph mixes partial gradients with whole ones."""
    sides: dict[Any, bool] = {}
    pending: list[tuple[Any, bool]] = [(output.grad_fn, False) for output in outputs]
    while pending:
        node, is_inside = pending.pop()
        if node is None or sides.get(node) == is_inside:
            continue
        params = getattr(node, "params", [])
        below = getattr(node, "input_is_inside", None)
        is_input = any(getattr(node, "variable", None) is tensor for tensor in inputs)
        if node in sides or below == is_inside or (is_inside and (is_input or getattr(node, "is_gathered", False))):
            return None
        sides[node] = is_inside
        anchors = [param.context.anchor.grad_fn for param in params]
        children = [child for child, _ in node.next_functions if child not in anchors]
        pending += [(child, is_inside if below is None else below) for child in children]
        if any(sides.setdefault(param, is_inside) != is_inside for param in params if param.spec.split is None):
            return None
    return {param for param, is_inside in sides.items() if isinstance(param, ManagedParam) and is_inside}


def attempt(action: Callable[[], Any]) -> Any:
    """Its result, or `None` if the module's code does not fit these shapes or dtypes."""
    try:
        return action()
    except (CommunicationError, torch.OutOfMemoryError):
        raise
    except Exception:
        return None


class _Trials:
    """One pass, which tries each region on its first inputs. Training picks a mode, and evaluation has to agree."""

    def __init__(self, prober: Prober, modes: dict[Region, Mode], is_training: bool) -> None:
        self.is_training = is_training
        self.prober = prober
        self.tp = prober.context.tp
        self.modes = modes
        self.found: dict[Hashable, Mode] = {}
        self.seen: set[Region] = set()
        self.only_projecting: set[Region] = set()

    def run(self, region: Region, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if region not in self.seen:
            self.seen.add(region)
            # Gathering every layer's experts would take long, and they differ in their values only.
            is_experts = isinstance(region, ExpertsRegion)
            kind = (type(region.module), *(p.shape for p in region.module.parameters())) if is_experts else region
            if self.tp.any(is_watched(region.shows_shards), _ABOUT):  # a trial would show the hook shards
                kind = region
                self.found[kind] = Mode.GATHERED
            if kind not in self.found:
                with self.prober.unrecorded():
                    self.found[kind] = self._best_mode(region, *region.bind(forward, args, kwargs))
            self.modes[region] = self.found[kind]
            # The pass goes on gathered, since a later region's reference run may read what this one hands on.
            region.set_mode(self.modes[region] if is_experts else Mode.GATHERED)
        with Patches() as patches:
            for module in filter(params_of, region.module.modules()) if region in self.only_projecting else ():
                wrap_forward(module, Slot.PROBE, partial(self._note_autocast, region), patches)
            return forward(*args, **kwargs)

    def _note_autocast(self, region: Region, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A layer that the block runs outside autocast needs the input as it is. The trials cannot see that."""
        if not torch.is_autocast_enabled(region.context.device.type):
            self.only_projecting.discard(region)
        return forward(*args, **kwargs)

    def _best_mode(self, region: Region, call: Forward, arguments: Arguments) -> Mode:
        candidates = region.local_modes if self.is_training else (self.modes.get(region, Mode.GATHERED),)
        if Mode.GATHERED in candidates:
            return Mode.GATHERED
        with in_float32(region.module, self.prober):
            mode = self._first_that_agrees(region, candidates, call, arguments, TOLERANCE)
        if mode != Mode.GATHERED and self.prober.structure.float32_kernels:  # the real kernels have not run yet
            return self._first_that_agrees(region, [mode], call, arguments, COARSE_TOLERANCE)
        return mode

    def _first_that_agrees(
        self, region: Region, candidates: Sequence[Mode], call: Forward, arguments: Arguments, tolerance: float
    ) -> Mode:
        region.set_mode(Mode.GATHERED)
        reference = attempt(lambda: _observe(region, call, arguments))
        if self.tp.any(reference is None, _ABOUT):
            return Mode.GATHERED
        if self.tp.any(attempt(lambda: self._leaks(region, call, arguments)) is not False, _ABOUT):
            return Mode.GATHERED
        want = reference[1]
        if isinstance(region, LinearRegion):
            if want.shape[-1] != region.row.width:
                return Mode.GATHERED
            want = take(want, region.row.layout(want))
        for mode in candidates:
            region.set_mode(mode)
            is_sound, only_projects = attempt(lambda: _inspect_graph(region, call, arguments)) or (False, False)
            is_unsound, has_other_readers = self.tp.all_reduce_max([not is_sound, not only_projects], _ABOUT)
            if not is_unsound:
                _, got = _observe(region, call, arguments)
                if not self.tp.any(not is_close(got, want, tolerance), _ABOUT):
                    if isinstance(region, LinearRegion) and not has_other_readers:
                        self.only_projecting.add(region)
                    return mode
        return Mode.GATHERED

    def _leaks(self, region: Region, call: Forward, arguments: Arguments) -> bool:
        def run(**named: Any) -> None:
            with self.prober.unrecorded():
                call(named)

        upcasts = region.context.state.upcasts
        with torch.enable_grad(), region.context.using(is_dry=True):
            return LeakTracer().leaks(run, (), {name: fresh(value, upcasts) for name, value in arguments.items()})


def _inspect_graph(region: Region, call: Forward, arguments: Arguments) -> tuple[bool, bool]:
    """Whether it is sound, and whether only linear layers read its first input.

    It runs no collective, so a crash on one rank strands no other.
    """
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and name not in PER_HEAD_ARGUMENTS
    }
    with torch.enable_grad(), region.context.using(is_dry=True):
        output, _ = _observe(region, call, arguments | leaves)
    inputs = list(leaves.values())
    hidden = leaves.get("hidden_states", next(iter(inputs), None))
    return params_inside([output], inputs) is not None, hidden is not None and _is_only_projected(hidden, output)


def _is_only_projected(x: torch.Tensor, output: torch.Tensor) -> bool:
    """Walks down from the output, and notes what last computed on the way. Casts, views and entries compute nothing."""
    seen = set()
    pending: list[tuple[Any, bool]] = [(output.grad_fn, False)]
    while pending:
        node, is_projected = step = pending.pop()
        if node is None or step in seen:
            continue
        seen.add(step)
        if getattr(node, "variable", None) is x and not is_projected:
            return False
        if not (node.name().startswith(_CASTS_AND_VIEWS) or getattr(node, "input_is_inside", None) is False):
            is_projected = isinstance(getattr(node, "layer", None), LocalLinear)
        pending += [(child, is_projected) for child, _ in node.next_functions]
    return True


def _observe(region: Region, call: Forward, arguments: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the value to compare: the row's input, which shows a fault even if the row starts as zeros."""
    row_inputs: list[torch.Tensor] = []

    def note_input(forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        row_inputs.append(x)
        return forward(x, *args, **kwargs)

    with Patches() as patches, RngFork(region.context.device).seeded(0):
        if isinstance(region, LinearRegion):
            wrap_forward(region.row.projection.module, Slot.PROBE, note_input, patches)
        upcasts = region.context.state.upcasts
        output = first_tensor(call({name: fresh(value, upcasts) for name, value in arguments.items()}))
    return output, (row_inputs[0] if row_inputs else output).detach()
