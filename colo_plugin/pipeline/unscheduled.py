"""Calls of the model outside a schedule: evaluation, and loops that call `backward` after each microbatch.

The stages run one after another, and every rank gets the output, so every rank computes the true loss. Only the last
stage differentiates it. The gradient then travels back through the passes that the loss used.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.config import Refusal
from colo_plugin.pipeline.audit import from_layer
from colo_plugin.pipeline.executor import Executor
from colo_plugin.pipeline.outputs import SharedOutput, pack
from colo_plugin.pipeline.relay import FAILED, relay
from colo_plugin.pipeline.routes import Trail, nodes_of, walk
from colo_plugin.pipeline.stage import StageRun, take_gradients, with_gradients
from colo_plugin.tensor.deferred import realize

BackwardPass = Callable[[], AbstractContextManager[Any]]
BARE_BACKWARD = (
    "Under a pipeline, gradients must travel between ranks, which loss.backward() and torch.autograd.grad do not "
    "arrange. Call accelerator.backward(loss) on every rank."
)


@dataclass(eq=False)
class _Pass:
    """This rank's share of one forward pass that may get a backward pass."""

    inputs: dict[int, list[torch.Tensor]]  # by virtual stage; those that need gradients
    outputs: dict[int, list[torch.Tensor]]
    trails: list[Trail]
    problems: dict[int, str] = field(default_factory=dict)  # if the loss uses the tensor at this place of the output


@dataclass(eq=False)
class _Ticket:
    """The output's graph holds it, so it dies when no backward pass can reach that output any more."""

    calls: UnscheduledCalls
    number: int | None  # of the pass; `None` for a module that ran on the last stage alone


class _Shared(torch.autograd.Function):
    """Puts a copy of the last stage's tensor in the graph. There, it passes its gradient on to the original."""

    @staticmethod
    def forward(ctx: Any, ticket: _Ticket, place: int, box: list[torch.Tensor], *parents: torch.Tensor) -> torch.Tensor:
        ctx.ticket = ticket
        ctx.place = place
        return box.pop()  # were it an input, the result would be a view that cannot be edited

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not ctx.ticket.calls.is_in_backward:
            raise Refusal(BARE_BACKWARD)
        return None, None, None, grad


def _pass_of(node: Node) -> int | None:
    ticket = getattr(node, "ticket", None)
    return ticket.number if isinstance(ticket, _Ticket) else None


class UnscheduledCalls:
    """Keeps the passes that await a backward pass. All the stages of a pipeline keep the same ones."""

    def __init__(self, executor: Executor, tp: Group, replica: Group) -> None:
        self.executor = executor
        self.stages = executor.stages
        self.group = executor.group
        self.tp = tp
        self.replica = replica
        self.is_in_backward = False
        self._passes: dict[int, _Pass] = {}
        self._tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def forward(self, call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
        """Run `call`, which passes through all the layers."""
        context = self.stages.context
        keeps_graph = torch.is_grad_enabled() and not context.state.is_probing
        if not context.state.is_probing:
            self.replica.require_all(
                f"a forward pass through the pipeline {'with' if keeps_graph else 'without'} gradients"
            )
        self._drop_unreachable()
        if keeps_graph and any(_pass_of(node) is not None for node in walk(nodes_of(inputs), _is_pass)):
            raise Refusal(
                "A pipeline cannot send gradients from one pass through the model into the output of another. "
                "Detach that output, or use tp_degree or zero_stage=3 instead of pp_degree."
            )
        runs = relay(self.executor, call, [self.tp] if keeps_graph else None)
        shared = SharedOutput(runs[-1][1], self.group, context)
        if not keeps_graph:
            return shared.unpack()
        number = next(self._numbers)
        self._passes[number] = self._record(runs, shared)
        ticket = self._tickets[number] = _Ticket(self, number)
        return shared.unpack(partial(_attach, ticket, []))

    def on_last_stage(self, call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
        """Run `call`, which needs only the last stage's weights, as a head does."""
        self.replica.require_all("a call of a module that the last pipeline stage holds")
        inputs = [realize(tensor) for tensor in inputs]  # every rank fetches lazy ones, and the last then finds them
        with self.group.failing_together("running a module of the last pipeline stage"):
            output = call() if self.group.index == self.group.size - 1 else None
        shared = SharedOutput(output, self.group, self.stages.context)
        return shared.unpack(partial(_attach, _Ticket(self, None), inputs) if torch.is_grad_enabled() else None)

    def _record(self, runs: list[tuple[StageRun, Any]], shared: SharedOutput) -> _Pass:
        audit = self.stages.audit
        record = _Pass(
            inputs={run.virtual_stage: with_gradients(run.incoming) for run, _ in runs},
            outputs={run.virtual_stage: with_gradients(run.outgoing) for run, _ in runs},
            trails=[run.trail for run, _ in runs],
        )
        for run, result in runs:
            if self.stages.is_last(run):
                problems = [audit.on_last(tensor, run.trail) for tensor in shared.originals]
            elif run.goes_on and not run.trail.failure:
                problems = [audit.on_early(tensor, run.trail) for tensor in pack(result)[1]]
            else:
                continue
            if len(problems) != shared.num_tensors:  # the last stage's output lacks what only this one computes
                problems = [max(problems, default="")] * shared.num_tensors
            record.problems |= {place: problem for place, problem in enumerate(problems) if problem}
        return record

    def _drop_unreachable(self) -> None:
        if self._passes:
            mine = [number in self._tickets for number in self._passes]
            flags = self.group.all_reduce_max(mine, "which forward passes are still in use")
            self._passes = dict(itertools.compress(self._passes.items(), flags))

    def clear(self) -> None:
        """The weights have changed."""
        self._passes.clear()

    def backward(self, loss: torch.Tensor, backward_pass: BackwardPass, **options: Any) -> None:
        """Every rank calls it, with the same loss."""
        if options.get("inputs") is not None or options.get("create_graph"):
            raise Refusal("A pipeline's backward pass takes neither inputs= nor create_graph=. Remove them.")
        if not loss.requires_grad:
            raise RuntimeError("The loss does not require grad. Compute it with gradients on, from trainable weights.")
        self.replica.require_all("a backward pass through the pipeline")
        numbers = self._passes_behind(loss)
        self.stages.audit.conclude(self.replica)
        keeps_graph = bool(options.get("retain_graph"))
        numbers = self._send_gradients_back(
            partial(self._from_loss, loss, options), numbers, backward_pass, keeps_graph
        )
        if not keeps_graph:
            self.stages.audit.review([trail for number in numbers for trail in self._passes.pop(number).trails])

    def _send_gradients_back(
        self, from_loss: Callable[[], None], numbers: list[int], backward_pass: BackwardPass, keeps_graph: bool
    ) -> list[int]:
        """Returns the passes that the last stage's loss used. If a stage raises, every rank does."""
        p2p, last = self.executor.p2p, self.stages.num_virtual_stages - 1
        failure = None
        for virtual_stage in reversed(range(self.group.index, last + 1, self.group.size)):
            grads: Any = dict.fromkeys(numbers) if virtual_stage == last else p2p.recv_backward()
            if grads != FAILED:
                numbers = list(grads)
                try:
                    with backward_pass():
                        if virtual_stage == last:
                            from_loss()
                        else:
                            self._from_next_stage(virtual_stage, grads, keeps_graph)
                    grads = {number: take_gradients(self._passes[number].inputs[virtual_stage]) for number in numbers}
                except CommunicationError:
                    raise
                except Exception as error:
                    failure = error
                    grads = FAILED
            if virtual_stage:
                p2p.send_backward(grads, with_header=True)
        with self.group.failing_together("running its pipeline stage's backward pass"):
            if failure:
                raise failure
        return numbers

    def _from_loss(self, loss: torch.Tensor, options: dict[str, Any]) -> None:
        self.is_in_backward = True
        try:
            loss.backward(**options)
        finally:
            self.is_in_backward = False

    def _from_next_stage(self, virtual_stage: int, grads: dict[int, list[torch.Tensor]], keeps_graph: bool) -> None:
        outputs = [tensor for number in grads for tensor in self._passes[number].outputs[virtual_stage]]
        torch.autograd.backward(outputs, list(itertools.chain(*grads.values())), retain_graph=keeps_graph)

    def _passes_behind(self, loss: torch.Tensor) -> list[int]:
        """Those whose outputs the loss uses. Any other route into the layers exists on one rank only."""
        audit, numbers = self.stages.audit, set()
        trails = [trail for record in self._passes.values() for trail in record.trails]
        for node in walk(nodes_of(loss), _is_pass):
            if (number := _pass_of(node)) is not None:
                if number not in self._passes:
                    raise RuntimeError(
                        "The loss uses a forward pass whose graph is gone, after a backward pass or the optimizer's "
                        "step. Pass retain_graph=True to the first backward pass, or run the model again."
                    )
                numbers.add(number)
                audit.note(self._passes[number].problems.get(node.place, ""))  # type: ignore[attr-defined]
            else:
                layers = [layer for trail in trails if (layer := trail.layer_of(node)) is not None]
                audit.note(from_layer(layers[0]) if layers else audit.early_weight(node))
            if audit.problem:
                break
        return sorted(numbers)


def _is_pass(node: Node) -> bool:
    return _pass_of(node) is not None


def _attach(
    ticket: _Ticket, inputs: Sequence[torch.Tensor], place: int, copy: torch.Tensor, original: torch.Tensor | None
) -> torch.Tensor:
    parents = [torch.empty(0, requires_grad=True), *inputs] if original is None else [original]
    return _Shared.apply(ticket, place, [copy], *parents)
