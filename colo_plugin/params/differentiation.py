"""`torch.autograd.grad` with respect to a sharded model's parameters, whose gradients mostly bypass autograd."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from colo_plugin.params.parameter import ManagedParam, managed_param_of
from colo_plugin.params.patches import Patches


def differentiate(
    params: Sequence[ManagedParam], outputs: Any, inputs: Sequence[torch.Tensor], **options: Any
) -> tuple[torch.Tensor | None, ...]:
    """`params` are all of the job's. As under DDP, the result is this replica's own, and no `.grad` changes."""
    context = params[0].context
    if context.tp.size > 1 or context.tokens or any(param.is_sharded for param in params):
        raise RuntimeError(
            "torch.autograd.grad cannot give a sharded parameter's gradient. Call accelerator.backward(loss), and read "
            ".grad, whole inside `with colo_plugin.gathered(model, with_grads=True):`."
        )
    found: dict[ManagedParam, torch.Tensor] = {}

    @contextmanager
    def capture(param: ManagedParam) -> Iterator[tuple[torch.Tensor, bool]]:
        if is_new := param not in found:
            found[param] = torch.empty(param.spec.shape, dtype=param.spec.dtypes.reduced, device=context.device)
        yield found[param], is_new

    # A gradient may also arrive through autograd: at the object itself, or at the tensor that the model's code reads.
    routes = [(each, param.leaf) if (param := managed_param_of(each)) else (each,) for each in inputs]
    sources = [tensor for route in routes for tensor in route if tensor is not None and tensor.requires_grad]
    with Patches() as patches, context.using(is_backward=True), torch._C.DisableTorchFunctionSubclass():
        for param in params:
            patches.set(param, "capture", partial(capture, param))
        lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
        direct = torch.autograd.grad(outputs, [*sources, context.anchor._base], **lenient)  # type: ignore[arg-type]
    by_source = dict(zip(sources, direct, strict=False))
    results = []
    for each, route in zip(inputs, routes, strict=True):
        terms = [found.get(managed_param_of(each)), *map(by_source.get, route)]  # type: ignore[arg-type]
        results.append(_total(each, [term for term in terms if term is not None], options))
    return tuple(results)


def _total(tensor: torch.Tensor, terms: list[torch.Tensor], options: dict[str, Any]) -> torch.Tensor | None:
    if terms:
        return sum(terms[1:], terms[0]).to(tensor.dtype)
    if not tensor.requires_grad or not (options.get("allow_unused") or options.get("materialize_grads")):
        raise RuntimeError(
            "One of the differentiated Tensors does not require grad, or was not used in the graph. For the latter, "
            "set allow_unused=True."
        )
    return torch.zeros_like(tensor) if options.get("materialize_grads") else None
