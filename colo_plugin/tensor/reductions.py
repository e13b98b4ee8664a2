"""Norms, sums and the like of a whole tensor, from one small result for each rank's share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.linalg import vector_norm

from colo_plugin.tensor.share import Share

Function = Callable[[torch.Tensor], torch.Tensor]
_CHECKSUM_BLOCK = 2**22  # elements
HOST_NORM_BLOCK = 2**14  # elements
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_PLAIN = {"max": torch.max, "amax": torch.max, "min": torch.min, "amin": torch.min, "any": torch.any, "all": torch.all}


class Reduction(NamedTuple):
    of_share: Function
    combine: Function  # takes the ranks' results, stacked


def host_norm(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """In blocks. The CPU kernel keeps one running sum, which in float32 loses 9% of an 8B model's head."""
    norms = []
    for tensor in filter(torch.numel, tensors):
        flat = tensor.flatten()
        blocks, rest = flat.tensor_split([len(flat) - len(flat) % HOST_NORM_BLOCK])
        if len(blocks):
            norms.append(vector_norm(blocks.view(-1, HOST_NORM_BLOCK), order, dim=1))
        if len(rest):
            norms.append(vector_norm(rest, order).view(1))
    return vector_norm(torch.cat(norms), order, dtype=torch.float64) if norms else torch.zeros((), dtype=torch.float64)


def fingerprint(tensor: torch.Tensor | None) -> int | None:
    """It depends on each element's position too. An edit through `.data` leaves no other trace."""
    if tensor is None:
        return None
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for block in tensor.detach().contiguous().view(-1).view(bits).split(_CHECKSUM_BLOCK):
        weights = torch.arange(1, 2 * len(block) + 1, 2, device=block.device)
        total = total * 1_000_003 + (block * (weights**3)).sum()  # odd weights, and the sum wraps around
    return int(total)


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_floating_point() else values


def _norm(order: float, values: torch.Tensor) -> torch.Tensor:
    values = _widened(values)
    return host_norm([values], order) if values.is_cpu else vector_norm(values, order).double()


def _sum(values: torch.Tensor) -> torch.Tensor:
    return _widened(values).sum()


def _moments(values: torch.Tensor) -> torch.Tensor:
    variance, mean = torch.var_mean(_widened(values), correction=0)
    return torch.stack([mean.new_tensor(len(values)), mean, variance]).double()


def _variance(correction: float, moments: torch.Tensor) -> torch.Tensor:
    counts, means, variances = moments.T
    mean = (counts * means).sum() / counts.sum()
    return (counts * (variances + (means - mean) ** 2)).sum() / (counts.sum() - correction)


def find_reduction(name: str, rest: Sequence[Any], kwargs: Mapping[str, Any], share: Share) -> Reduction | None:
    """For `name(tensor, *rest, **kwargs)`, if that reduces all the elements to one."""
    options = {key: value for key, value in kwargs.items() if value is not None and key != "dtype"}
    if options.pop("keepdim", False):
        return None
    if name in _NORMS:
        order = rest[0] if len(rest) == 1 else options.pop("p", options.pop("ord", None))
        is_matrix_norm = name == "linalg_norm" and len(share.layout.shape) > 1 and order not in (None, "fro")
        if len(rest) > 1 or options or is_matrix_norm or order == "nuc":
            return None
        order = 2 if order in (None, "fro") else order
        if order == 0:
            return Reduction(torch.count_nonzero, torch.sum)
        return Reduction(partial(_norm, order), partial(vector_norm, ord=order))
    correction = options.pop("correction", options.pop("unbiased", 1))
    if rest or options:
        return None
    if name in _PLAIN:
        return Reduction(_PLAIN[name], _PLAIN[name])
    numel = math.prod(share.layout.shape)
    return {
        "sum": Reduction(_sum, torch.sum),
        "count_nonzero": Reduction(torch.count_nonzero, torch.sum),
        "mean": Reduction(_sum, lambda sums: sums.sum() / numel),
        "var": Reduction(_moments, partial(_variance, correction)),
        "std": Reduction(_moments, lambda moments: _variance(correction, moments).sqrt()),
    }.get(name)


def reduce_whole(reduction: Reduction, share: Share, values: torch.Tensor) -> torch.Tensor:
    """On the host. Every rank of the share's group calls it, and its gradient reaches this rank's elements."""
    if not share.can_communicate():
        share.refuse("Code inside a pipeline's step")
    owned = share.owned(values)
    mine = reduction.of_share(owned).cpu() if owned.numel() else None
    results = share.group.all_gather_object(mine if mine is None else mine.detach(), f"a norm or sum of {share.name}")
    results[share.group.index] = mine
    total = reduction.combine(torch.stack([result for result in results if result is not None]))
    # The tp ranks' backward passes must reach the same parameters, even where one owns nothing.
    return total + owned.sum().cpu() if mine is None and owned.requires_grad and total.is_floating_point() else total
