"""Runs each experts module on this rank's experts, for the tokens of all the expert-parallel ranks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import Group
from colo_plugin.config import Refusal
from colo_plugin.expert_parallel.exchange import Exchange
from colo_plugin.expert_parallel.load import ExpertLoad
from colo_plugin.expert_parallel.recomputation import Routings
from colo_plugin.expert_parallel.routing import Routing, route, to_rows, to_tokens
from colo_plugin.ops.linear import compute_dtype
from colo_plugin.params.module_view import params_of, params_within
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, slots_of, wrap_forward
from colo_plugin.params.structure import ModelStructure, lineage

Barrier = Callable[[str], None]  # waits on the host until the group's ranks have all come to the step that it names


@dataclass(frozen=True)
class ExpertGroup:
    """What the experts modules of one model share."""

    ranks: Group
    barrier: Barrier
    context: PassContext
    load: ExpertLoad
    routings: Routings


def distribute_experts(
    structure: ModelStructure, ranks: Group, barrier: Barrier, context: PassContext, load: ExpertLoad, patches: Patches
) -> None:
    """Call it after the adapters are wrapped and before the tp regions, which then sum tokens and not their copies."""
    if ranks.size == 1:
        return
    group = ExpertGroup(ranks, barrier, context, load, Routings())
    held = {module for module in structure.experts if params_of(module)["down_proj"].storage is not None}
    for name, module in structure.modules.items():
        if module in held:
            experts = _Experts(name, module, structure.weight_adapters.get(module, []), group)
            wrap_forward(module, Slot.TENSOR_PARALLEL, experts.forward, patches)
    for name, stack in structure.stacks.items():
        if layers := [member for member in stack.modules() if not held.isdisjoint(member.modules())]:
            caller = structure.modules[lineage(name)[-1]]
            wrap_forward(caller, Slot.EXPERT_PARALLEL, partial(group.routings.around, layers), patches)


@contextmanager
def own_experts_only(module: nn.Module, rows: torch.Tensor | None = None) -> Iterator[None]:
    """Inside it, an experts module looks as if it had been built with this rank's experts. Others stay as they are."""
    params = [param for param in params_within(module) if param.spec.experts]
    with Patches() as patches:
        if params and rows is not None:
            patches.set(module, "num_experts", params[0].local_shape[0])
            dtype = _product_dtype(module, rows)
            for param in params:
                patches.set(param, "experts_dtype", dtype)
        yield


def _product_dtype(module: nn.Module, rows: torch.Tensor) -> torch.dtype:
    """What the experts' matrices are read as. Grouped products need rows that are a multiple of 16 bytes."""
    down = params_of(module)["down_proj"]
    is_aligned = all(size % 8 == 0 for size in down.local_shape[1:])
    return compute_dtype(rows) if is_aligned and down.dtype == torch.float32 else down.dtype


class _Experts:
    """Sends each row to its expert's rank, where the module's own forward takes it as a token with one choice.

    The router's weight travels along, so what comes back is only added up, and backward does not need it.
    """

    def __init__(self, name: str, module: nn.Module, adapters: Sequence[nn.Module], group: ExpertGroup) -> None:
        self.name = name
        self.module = module
        self.group = group
        self.params = [param for owner in (module, *adapters) for param in params_within(owner)]
        cut = params_of(module)["down_proj"].spec.experts
        assert cut is not None and cut.spans is not None
        self.spans = [span for (span,) in cut.spans]
        start, stop = self.spans[group.ranks.index]
        self.num_own = stop - start
        self.argument_names = list(inspect.signature(type(module).forward).parameters)[1:4]

    def forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        inputs = [*args, *(kwargs.pop(name) for name in self.argument_names[len(args) :] if name in kwargs)]
        if kwargs or len(inputs) != 3 or any(x.dim() != 2 for x in inputs):
            raise Refusal(
                f"ep_degree needs {self.name} to be called with three matrices that have a row for each token: the "
                "hidden states, the chosen experts and their weights. Call it so, or remove ep_degree."
            )
        context = self.group.context
        if not context.is_running:
            raise Refusal(f"Under ep_degree, {self.name} runs only within the model. Call the model, on every rank.")
        run = self._probe if context.state.is_probing else self._exchange
        return run(forward, *inputs)

    def _probe(
        self, forward: Forward, hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """A probe may fail on one rank alone, so nothing travels, and this rank's experts stand in for all."""
        if not self.num_own:
            return hidden * weights[:, :1].to(hidden.dtype) * 0
        with own_experts_only(self.module, hidden):
            return forward(hidden, choices % self.num_own, weights)

    def _exchange(
        self, forward: Forward, hidden: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        group, anchor = self.group, self.group.context.anchor
        needs_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weights.requires_grad)
        group.barrier(f"send tokens to {self.name}")
        routing = group.routings.recall() or self._route(choices, needs_gradient)
        needs_gradient |= routing.needs_gradient
        learns = any(param.requires_grad for param in self.params)

        dispatch, combine = self._exchanges(routing)
        tokens = hidden.to(compute_dtype(hidden))
        rows, weights = dispatch(anchor if needs_gradient else None, *to_rows(tokens, weights, routing))
        if len(rows):
            rows = self._run_own(forward, rows, routing.expert_ids().unsqueeze(1), weights)
        # With no rows, the empty input stands for the result, so backward still reaches both exchanges.
        (rows,) = combine(anchor if needs_gradient or learns else None, rows)
        return to_tokens(rows, routing).to(hidden.dtype)

    def _run_own(self, forward: Forward, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        # All that autocast would do for the grouped forward is to widen each row, for a sum that has one term.
        is_needless = self._is_grouped() and _product_dtype(self.module, rows) == rows.dtype
        autocast = torch.autocast(rows.device.type, enabled=False) if is_needless else nullcontext()
        with own_experts_only(self.module, rows), autocast:
            return forward(rows, ids, weights).to(rows.dtype)

    def _is_grouped(self) -> bool:
        slots = slots_of(self.module)
        kind = getattr(self.module.config, "_experts_implementation", None)
        return kind in ("grouped_mm", "auto") and slots is not None and slots.inner is None

    def _exchanges(self, routing: Routing) -> tuple[Exchange, Exchange]:
        def meeting(step: str) -> Callable[[], None]:
            return partial(self.group.barrier, f"{step} {self.name}")

        ranks, sent, received = self.group.ranks, routing.send_sizes, routing.receive_sizes
        return (
            Exchange(ranks, sent, received, None, meeting("return gradients from")),  # they met to route
            Exchange(ranks, received, sent, meeting("return tokens from"), meeting("send gradients to")),
        )

    def _route(self, choices: torch.Tensor, needs_gradient: bool) -> Routing:
        group = self.group
        routing = route(choices, self.spans, needs_gradient, group.ranks)
        group.routings.keep(routing)
        if self.module.training and group.context.state.has_graph and not is_in_autograd():
            group.load.add(self.name, routing.load)
        return routing
