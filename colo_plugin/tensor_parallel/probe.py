"""Proves, on a few tokens, that a region gives the same values and gradients when it runs locally."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.ops.scope import Scope
from colo_plugin.ops.weight import Weight
from colo_plugin.tensor.transfer import take
from colo_plugin.tensor_parallel.local_heads import PER_HEAD_ARGUMENTS
from colo_plugin.tensor_parallel.region import ExpertsRegion, Forward, LinearRegion, Mode, Region, first_tensor


def is_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    is_coarse = want.dtype.itemsize < 4 or (want.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32")
    tolerance = 2e-2 if is_coarse else 1e-4
    return got.shape == want.shape and bool((got.float() - want.float()).norm() <= tolerance * want.float().norm())


def weights_inside(outputs: Iterable[torch.Tensor], inputs: Sequence[torch.Tensor] = ()) -> set[Weight] | None:
    """The weights whose gradients are partial; `None` if the graph mixes partial gradients with whole ones."""
    sides: dict[Any, bool] = {}
    pending: list[tuple[Any, bool]] = [(output.grad_fn, False) for output in outputs]
    while pending:
        node, is_inside = pending.pop()
        if node is None or sides.get(node) == is_inside:
            continue
        weights, below = getattr(node, "weights", []), getattr(node, "input_is_inside", None)
        is_input = any(getattr(node, "variable", None) is tensor for tensor in inputs)
        if node in sides or below == is_inside or (is_inside and (is_input or getattr(node, "is_gathered", False))):
            return None
        sides[node] = is_inside
        anchors = [weight.scope.anchor.grad_fn for weight in weights]
        children = [child for child, _ in node.next_functions if child not in anchors]
        pending += [(child, is_inside if below is None else below) for child in children]
        if any(sides.setdefault(weight, is_inside) != is_inside for weight in weights if weight.split is None):
            return None
    return {weight for weight, is_inside in sides.items() if isinstance(weight, Weight) and is_inside}


def choose_modes(
    regions: list[Region], layers: list[nn.Module], scope: Scope, world: Group, run_sample: Callable[[bool], bool]
) -> None:
    """`run_sample(with_graph)` runs the model on every rank, and says on all of them whether that worked."""
    verdicts: dict[Any, Mode] = {}
    for region in regions:
        region.on_next_call = partial(_try_region, region, verdicts)
    run_sample(False)
    for region in regions:
        region.on_next_call = None
        region.set_mode(verdicts.get(region, region.mode))
    # A value can also leave a region by a side door, such as keys shared between layers. Only the whole graph shows it.
    for suspects in ([], [r for r in regions if isinstance(r, LinearRegion) and r.share], regions):
        for region in suspects:
            region.set_mode(Mode.GATHERED)
        outputs: list[torch.Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(scope.setting(is_dry=True))
            for module in (*layers, *(region.module for region in regions)):
                hook = module.register_forward_hook(lambda _, __, out, into=outputs: into.append(first_tensor(out)))
                stack.enter_context(hook)
            has_run = run_sample(True)
        inside = weights_inside(outputs) if has_run else None
        if not any(world.largest([inside is None], "the tensor-parallel probe")) and inside is not None:
            for weight in inside:
                weight.is_partial = True
            return


def _try_region(region: Region, verdicts: dict[Any, Mode], call: Forward, arguments: dict[str, Any]) -> None:
    # Gathering every layer's experts would take long, and they differ in their values only.
    kind = (type(region.module), *(p.shape for p in region.module.parameters()))
    if isinstance(region, ExpertsRegion) and kind in verdicts:
        return region.set_mode(verdicts[kind])
    _, want = _observe(region, call, arguments)
    mode = next((mode for mode in region.modes if _agrees(region, mode, call, arguments, want)), Mode.GATHERED)
    verdicts[kind] = verdicts[region] = mode
    # The pass goes on gathered, since a later region's reference run may read what this one hands on.
    region.set_mode(mode if isinstance(region, ExpertsRegion) else Mode.GATHERED)


def _observe(region: Region, call: Forward, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and the value to compare: the row's input, which shows a fault even if the row starts as zeros."""
    seen: list[torch.Tensor] = []
    if isinstance(region, LinearRegion):
        region.on_row_input = seen.append
    try:
        output = first_tensor(region.run(call, {name: _fresh(value) for name, value in arguments.items()}))
    finally:
        if isinstance(region, LinearRegion):
            region.on_row_input = None
    return output, (seen[0] if seen else output).detach()


def _fresh(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value  # a module may change its input in place


def _agrees(region: Region, mode: Mode, call: Forward, arguments: dict[str, Any], want: torch.Tensor) -> bool:
    tp = region.scope.tp
    region.set_mode(mode)
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and name not in PER_HEAD_ARGUMENTS
    }
    try:
        with torch.enable_grad(), region.scope.setting(is_dry=True):
            output, _ = _observe(region, call, arguments | leaves)
        is_sound = weights_inside([output], list(leaves.values())) is not None
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the module's code does not fit local shapes
        is_sound = False
    if any(tp.largest([not is_sound], "the tensor-parallel probe")):
        return False
    _, got = _observe(region, call, arguments)
    if isinstance(region, LinearRegion):
        if want.shape[-1] != region.row.width:
            return False
        want = take(want, region.row.layout(want))
    return not any(tp.largest([not is_close(got, want)], "the tensor-parallel probe"))
