"""Where the rows of one call go. A row is a token together with one of the experts that it chose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse


@dataclass(frozen=True, eq=False)
class Routing:
    """Rows leave sorted by expert, and so arrive sorted by sender and then by expert."""

    order: torch.Tensor  # of this rank's rows, as they are sent
    top_k: int
    arrivals: torch.Tensor  # on the device: the rows from each rank for each of this rank's experts
    send_sizes: list[int]
    receive_sizes: list[int]
    load: list[int]  # the whole group's rows for each expert
    needs_gradient: bool  # the input does, on any rank

    def expert_ids(self) -> torch.Tensor:
        """Of the rows that arrive, counted from this rank's first expert."""
        runs = torch.repeat_interleave(self.arrivals.flatten(), output_size=sum(self.receive_sizes))
        return runs % self.arrivals.shape[1]


def route(choices: torch.Tensor, spans: Sequence[tuple[int, int]], needs_gradient: bool, group: Group) -> Routing:
    """Every rank calls it. It waits for the device once, since the host needs the sizes of the all-to-all."""
    num_experts = spans[-1][1]
    ids = choices.flatten().long()
    # A rank's message: its rows for each expert, then those for no expert, and then its flag.
    counts = ids.new_zeros(group.size, num_experts + 2)
    bins = ids.clamp(-1, num_experts) % (num_experts + 1)
    counts[group.index].scatter_add_(0, bins, torch.ones_like(ids))
    if needs_gradient:
        counts[group.index, -1:].fill_(1)
    pending = group.all_gather(counts.view(-1))
    order = ids.argsort(stable=True)
    pending.wait()
    table = counts.tolist()
    *load, num_strays, num_flags = map(sum, zip(*table, strict=True))
    if num_strays:
        refuse([f"A router chose an expert outside its {num_experts}. Under ep_degree, give such a choice weight 0."])
    own = slice(*spans[group.index])
    return Routing(
        order=order,
        top_k=choices.shape[-1],
        arrivals=counts[:, own],
        send_sizes=[sum(table[group.index][start:stop]) for start, stop in spans],
        receive_sizes=[sum(row[own]) for row in table],
        load=load,
        needs_gradient=bool(num_flags),
    )


def _copy_to_rows(tokens: torch.Tensor, routing: Routing) -> torch.Tensor:
    return tokens.index_select(0, routing.order // routing.top_k)


def _sum_to_tokens(rows: torch.Tensor, routing: Routing) -> torch.Tensor:
    """In one kernel, which adds in a fixed order, where `index_add_` would use atomics."""
    return functional.embedding_bag(_places(routing).view(-1, routing.top_k), rows.detach(), mode="sum")


def _sort_weights(weights: torch.Tensor, routing: Routing) -> torch.Tensor:
    return weights.reshape(-1, 1).index_select(0, routing.order)


def _unsort_weights(weights: torch.Tensor, routing: Routing) -> torch.Tensor:
    return weights.index_select(0, _places(routing)).view(-1, routing.top_k)


def _places(routing: Routing) -> torch.Tensor:
    order = routing.order
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


Rearrangement = Callable[[torch.Tensor, Routing], torch.Tensor]


class _Rearrange(torch.autograd.Function):
    """It saves no tensor, so it never makes a layer's recomputation go on."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, routing: Routing, function: Rearrangement, transpose: Rearrangement
    ) -> torch.Tensor:
        ctx.routing = routing
        ctx.transpose = transpose
        return function(x, routing)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.transpose(grad, ctx.routing), None, None, None


def to_rows(tokens: torch.Tensor, weights: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy of each token for each of its experts, and the router's weight for it, in the order of sending."""
    return (
        _Rearrange.apply(tokens, routing, _copy_to_rows, _sum_to_tokens),
        _Rearrange.apply(weights, routing, _sort_weights, _unsort_weights),
    )


def to_tokens(rows: torch.Tensor, routing: Routing) -> torch.Tensor:
    """The sum of each token's rows."""
    return _Rearrange.apply(rows, routing, _sum_to_tokens, _copy_to_rows)
