"""Follows any schedule's list of actions for one training step."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from colo_plugin.comm.group import Pending
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Refusal
from colo_plugin.params.pass_state import WeightGradient
from colo_plugin.pipeline.header import Header
from colo_plugin.pipeline.p2p import P2P, Payload
from colo_plugin.pipeline.routes import Trail
from colo_plugin.pipeline.schedule import Action, Compute, Exchange, Message, Step, build_schedule
from colo_plugin.pipeline.stage import StageRun, Stages, boundary_payload, open_payload, take_gradients, with_gradients

MOST_EXCHANGES_IN_FLIGHT = 4
Key = tuple[int, int]  # a virtual stage and a microbatch


class Microbatches(Protocol):
    """What the executor needs from the training loop."""

    def loss(self, microbatch: int) -> torch.Tensor:
        """Run the model and the loss function. On an early stage, the result is a dummy."""

    def accept(self, loss: torch.Tensor) -> torch.Tensor:
        """Count a true loss. The result is what to differentiate."""

    def backward_pass(self, is_last: bool) -> AbstractContextManager[Any]: ...


class Executor:
    """Runs this rank's share of each step, and remembers between steps what the stages send each other."""

    def __init__(self, stages: Stages, mesh: ParallelMesh, schedule: str) -> None:
        self.stages = stages
        self.mesh = mesh
        self.group = mesh.pp
        self.schedule = schedule
        self.p2p = P2P(self.group, ring=True, device=stages.context.device)
        self.num_passes: int | None = None
        # Both ends know each batch's shapes, so a header is sent only for shapes not met before.
        self.headers: dict[Hashable, Header] = {}
        self.trainable: list[bool] = []
        self.switches: list[bool] = []  # as the whole loss function leaves them

    def forget(self, passes_too: bool) -> None:
        """Every stage calls it when the same batches may now give other boundaries."""
        self.headers.clear()
        if passes_too:
            self.num_passes = None
            self.stages.audit.restart()

    def note_passes(self, num_passes: int) -> None:
        """A stage that stops after its own layers also skips whatever the loss function would have put back."""
        if self.num_passes is None:
            self.num_passes = num_passes
            self.switches = self.stages.switches()
        elif num_passes != self.num_passes:
            raise Refusal("A pipeline needs the loss function to pass through the model equally often each time.")
        elif num_passes > 1 and self.switches != self.stages.switches():
            raise Refusal(
                "The loss function switches the model's mode or adapters for its last pass, and an early pipeline "
                "stage stops before they are switched back. Switch back in a `finally:`, or use a `with` block."
            )

    def run(self, microbatches: Microbatches, signatures: Sequence[Hashable]) -> None:
        """`signatures` tell the microbatches' shapes apart, alike on every stage."""
        if (trainable := self.stages.trainable()) != self.trainable:  # it decides which boundaries carry gradients
            self.trainable = trainable
            self.forget(passes_too=True)
        actions = build_schedule(self.schedule, self.group.size, len(signatures))[self.group.index]
        step = _Step(self, microbatches, signatures)
        step.follow(actions)
        self.stages.check_inputs()
        self.stages.audit.review(step.trails)
        self.stages.audit.conclude(self.mesh.world)


class _Step:
    def __init__(self, executor: Executor, microbatches: Microbatches, signatures: Sequence[Hashable]) -> None:
        self.executor = executor
        self.stages = executor.stages
        self.microbatches = microbatches
        self.signatures = signatures
        self.inbox: dict[Message, tuple[Payload, Pending]] = {}
        self.outbox: dict[Message, Payload] = {}
        self.inputs: dict[Key, list[torch.Tensor]] = {}  # those that need gradients
        self.outputs: dict[Key, list[torch.Tensor]] = {}
        self.postponed: dict[Key, list[WeightGradient]] = {}
        self.in_flight: deque[Pending] = deque()
        self.trails: list[Trail] = []

    def follow(self, actions: Sequence[Action]) -> None:
        waiting = deque(actions)
        while waiting:
            action = waiting.popleft()
            if isinstance(action, Exchange):
                self.exchange(action)
                continue
            # NCCL starts a transfer after the kernels that were launched before it, so this one goes first.
            if waiting and isinstance(following := waiting[0], Exchange) and self._can_start_early(following):
                self.exchange(following)
                waiting.popleft()
            self.compute(action)
        self.finish_exchanges()

    def _can_start_early(self, action: Exchange) -> bool:
        """It only receives, and has no header to wait for. The transfers keep their order, and so cannot deadlock."""
        activation, _ = _by_direction(action.receives)
        return not action.sends and (activation is None or self._header_key(activation) in self.executor.headers)

    def exchange(self, action: Exchange) -> None:
        """At one moment a rank sends at most one message, and each neighbour sends it at most one."""
        p2p, got = self.executor.p2p, {}
        activation_out, grad_out = _by_direction(action.sends)
        activation_in, grad_in = _by_direction(action.receives)
        with p2p.batch() as pending:
            # The next stage comes first, since its header must be on its way before this rank waits for one.
            if activation_out:
                activation = self.outbox.pop(activation_out)
                is_new = self._note_header(activation_out, activation)
                if grad_in:
                    like = self._header_of_gradient(grad_in)
                    got[grad_in] = p2p.send_forward_recv_backward(activation, like, with_header=is_new)
                else:
                    p2p.send_forward(activation, with_header=is_new)
            elif grad_in:
                got[grad_in] = p2p.recv_backward(self._header_of_gradient(grad_in))
            if activation_in:
                known = self.executor.headers.get(self._header_key(activation_in))
                if grad_out:
                    got[activation_in] = p2p.send_backward_recv_forward(self.outbox.pop(grad_out), known)
                else:
                    got[activation_in] = p2p.recv_forward(known)
                if known is None:
                    self._note_header(activation_in, got[activation_in])
            elif grad_out:
                p2p.send_backward(self.outbox.pop(grad_out))
        self.inbox.update({message: (payload, pending) for message, payload in got.items()})
        self.in_flight.append(pending)
        self.finish_exchanges(MOST_EXCHANGES_IN_FLIGHT)

    def finish_exchanges(self, leaving: int = 0) -> None:
        while len(self.in_flight) > leaving:
            self.in_flight.popleft().wait()

    def _header_key(self, message: Message) -> Hashable:
        return message.source, self.signatures[message.microbatch]

    def _note_header(self, message: Message, payload: Payload) -> bool:
        """Whether it is new."""
        header = Header.of(payload)
        known = self.executor.headers.setdefault(self._header_key(message), header)
        if known != header:
            raise RuntimeError(
                "Two batches of the same shapes gave activations of different shapes between pipeline stages. "
                "Cut and pad batches in the collator, not in the loss function, or use tp_degree or zero_stage."
            )
        return known is header

    def _header_of_gradient(self, message: Message) -> Header:
        return Header.of(self.outputs[message.target, message.microbatch])

    def _take(self, message: Message) -> Payload:
        payload, pending = self.inbox.pop(message)
        pending.wait()
        return payload

    def compute(self, action: Compute) -> None:
        step, virtual_stage, microbatch = action
        is_last = microbatch == len(self.signatures) - 1
        if step == Step.FORWARD:
            self._forward(virtual_stage, microbatch)
        elif step == Step.WEIGHT_GRADIENT:
            with self.microbatches.backward_pass(is_last):
                tasks = deque(self.postponed.pop((virtual_stage, microbatch)))
                while tasks:
                    tasks.popleft()()
        elif step == Step.INPUT_GRADIENT:
            postponed = self.postponed[virtual_stage, microbatch] = []
            with self.microbatches.backward_pass(is_last=False), self.stages.context.using(postponed=postponed):
                self._backward(virtual_stage, microbatch)
        else:
            with self.microbatches.backward_pass(is_last):
                self._backward(virtual_stage, microbatch)

    def _forward(self, virtual_stage: int, microbatch: int) -> None:
        mesh, audit, incoming = self.executor.mesh, self.stages.audit, []
        if virtual_stage:
            incoming = open_payload(self._take(Message(virtual_stage - 1, virtual_stage, microbatch)))
        self.inputs[virtual_stage, microbatch] = with_gradients(incoming)
        num_passes = len(incoming) if virtual_stage else self.executor.num_passes
        run = StageRun(virtual_stage, incoming, num_passes, peers=None if microbatch else [mesh.stage, mesh.batch])
        self.trails.append(run.trail)
        loss = self.stages.call(run, lambda: self.microbatches.loss(microbatch))
        if self.stages.is_last(run):
            audit.note(problem := audit.on_last(loss, run.trail))  # the step goes on, so that all ranks stop together
            self.outputs[virtual_stage, microbatch] = [] if problem else [self.microbatches.accept(loss)]
            return
        if run.goes_on and not run.trail.failure:
            audit.note(audit.on_early(loss, run.trail))
        self.executor.note_passes(len(run.outgoing))
        self.outbox[Message(virtual_stage, virtual_stage + 1, microbatch)] = boundary_payload(run.outgoing)
        self.outputs[virtual_stage, microbatch] = with_gradients(run.outgoing)

    def _backward(self, virtual_stage: int, microbatch: int) -> None:
        outputs = self.outputs.pop((virtual_stage, microbatch))
        inputs = self.inputs.pop((virtual_stage, microbatch))
        is_last = virtual_stage == self.stages.num_virtual_stages - 1
        grads = None if is_last else self._take(Message(virtual_stage + 1, virtual_stage, microbatch))
        if outputs:
            torch.autograd.backward(outputs, grads)
        if virtual_stage:
            self.outbox[Message(virtual_stage, virtual_stage - 1, microbatch)] = take_gradients(inputs)


def _by_direction(messages: Sequence[Message]) -> tuple[Message | None, Message | None]:
    """The activation and the gradient among them."""
    found = {message.target > message.source: message for message in messages}
    assert len(found) == len(messages)
    return found.get(True), found.get(False)
