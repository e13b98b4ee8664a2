"""Follows any schedule's list of actions for one training step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from colo_plugin.comm.group import Group, Pending
from colo_plugin.config import Refusal
from colo_plugin.ops.scope import Work
from colo_plugin.pipeline import wire
from colo_plugin.pipeline.p2p import P2P
from colo_plugin.pipeline.schedule import Compute, Exchange, Message, Step, build_schedule
from colo_plugin.pipeline.stage import Run, Stages, Unwind

MOST_EXCHANGES_IN_FLIGHT = 4


class Job(Protocol):
    """What the executor needs from the training loop."""

    def loss(self, microbatch: int) -> torch.Tensor:
        """Run the model and the loss function. The result is what to differentiate."""

    def backward_pass(self, is_last: bool) -> AbstractContextManager[Any]: ...


class Executor:
    def __init__(self, stages: Stages, group: Group, schedule: str) -> None:
        self.stages, self.schedule, self.group = stages, schedule, group
        self.p2p, self.host = P2P(group), P2P(group.on_host())
        self.num_passes: int | None = None
        # Both ends know each batch's shapes, so a boundary's form is sent only for shapes not met before.
        self.forms: dict[Hashable, wire.Form] = {}
        self.trainable: list[bool] = []
        self.switches: list[bool] = []  # as the whole loss function leaves them

    def forget(self, passes_too: bool) -> None:
        """Every stage calls it when the same batches may now give other boundaries."""
        self.forms.clear()
        if passes_too:
            self.num_passes = None

    def note_passes(self, num_passes: int) -> None:
        """A stage that stops after its own layers also skips whatever the loss function would have put back."""
        if self.num_passes is None:
            self.num_passes, self.switches = num_passes, self.stages.switches()
        elif num_passes != self.num_passes:
            raise Refusal("A pipeline needs the loss function to pass through the model equally often each time.")
        elif num_passes > 1 and self.switches != self.stages.switches():
            raise Refusal(
                "The loss function switches the model's mode or adapters for its last pass, and an early pipeline "
                "stage stops before they are switched back. Switch back in a `finally:`, or use a `with` block."
            )

    def run(self, job: Job, signatures: Sequence[Hashable]) -> None:
        """`signatures` tell the microbatches' shapes apart, alike on every stage."""
        if (trainable := self.stages.trainable()) != self.trainable:  # it decides which boundaries carry gradients
            self.trainable = trainable
            self.forget(passes_too=True)
        actions = build_schedule(self.schedule, self.group.size, len(signatures))[self.group.index]
        step = _Step(self, job, signatures)
        for action in actions:
            if isinstance(action, Exchange):
                step.exchange(action)
            else:
                step.compute(action)
        step.finish_exchanges()
        self.stages.check_inputs()


class _Step:
    def __init__(self, executor: Executor, job: Job, signatures: Sequence[Hashable]) -> None:
        self.executor, self.stages, self.job, self.signatures = executor, executor.stages, job, signatures
        self.inbox: dict[Message, tuple[list[torch.Tensor], Pending]] = {}
        self.outbox: dict[Message, list[torch.Tensor]] = {}
        self.outgoing_forms: dict[Message, wire.Form] = {}
        self.inputs: dict[tuple[int, int], list[torch.Tensor]] = {}  # those that need gradients, by part and microbatch
        self.outputs: dict[tuple[int, int], list[torch.Tensor]] = {}
        self.postponed: dict[tuple[int, int], list[Work]] = {}
        self.in_flight: deque[Pending] = deque()

    def _form_key(self, message: Message) -> Hashable:
        return message.source, self.signatures[message.microbatch]

    def exchange(self, action: Exchange) -> None:
        executor, size = self.executor, self.executor.group.size
        headers = [self._announce(message) for message in action.sends if message.target > message.source]
        receives = [(self._allocate(message), message.source % size) for message in action.receives]
        pending = executor.p2p.start([(self.outbox.pop(m), m.target % size) for m in action.sends], receives)
        self.inbox.update({m: (tensors, pending) for m, (tensors, _) in zip(action.receives, receives, strict=True)})
        self.in_flight.extend([*filter(None, headers), pending])
        self.finish_exchanges(MOST_EXCHANGES_IN_FLIGHT)

    def finish_exchanges(self, leaving: int = 0) -> None:
        while len(self.in_flight) > leaving:
            self.in_flight.popleft().wait()

    def _announce(self, message: Message) -> Pending | None:
        forms, key, form = self.executor.forms, self._form_key(message), self.outgoing_forms.pop(message)
        if key not in forms:
            forms[key] = form
            return wire.send_form(self.executor.host, form, message.target % self.executor.group.size)
        if forms[key] != form:
            raise RuntimeError(
                "Two batches of the same shapes gave activations of different shapes between pipeline stages. "
                "Cut and pad batches in the collator, not in the loss function, or use tp_degree or zero_stage."
            )
        return None

    def _allocate(self, message: Message) -> list[torch.Tensor]:
        if message.target < message.source:
            outputs = self.outputs[message.target, message.microbatch]
            return [output.new_empty(output.shape) for output in outputs]
        forms, key = self.executor.forms, self._form_key(message)
        if key not in forms:
            forms[key] = wire.receive_form(self.executor.host, message.source % self.executor.group.size)
        return [tensor for tensor, _ in wire.allocate(forms[key], self.stages.scope.device)]

    def _take(self, message: Message) -> list[torch.Tensor]:
        tensors, pending = self.inbox.pop(message)
        pending.wait()
        return tensors

    def compute(self, action: Compute) -> None:
        step, part, microbatch = action
        is_last = microbatch == len(self.signatures) - 1
        if step == Step.FORWARD:
            self._forward(part, microbatch)
        elif step == Step.WEIGHT_GRADIENT:
            with self.job.backward_pass(is_last):
                works = deque(self.postponed.pop((part, microbatch)))
                while works:
                    works.popleft()()
        else:
            postponed = self.postponed.setdefault((part, microbatch), []) if step == Step.INPUT_GRADIENT else None
            with self.job.backward_pass(is_last and postponed is None), self.stages.scope.setting(postponed=postponed):
                self._backward(part, microbatch)

    def _forward(self, part: int, microbatch: int) -> None:
        incoming, inputs = [], []
        if part:
            message = Message(part - 1, part, microbatch)
            form, tensors = self.executor.forms[self._form_key(message)], self._take(message)
            needs_grad = [flag for _, flag in wire.allocate(form, torch.device("meta"))]
            inputs = [tensor.requires_grad_() for tensor, flag in zip(tensors, needs_grad, strict=True) if flag]
            incoming = wire.assemble(form, iter(tensors))
        self.inputs[part, microbatch] = inputs
        run = Run(part, incoming, len(incoming) if part else self.executor.num_passes)
        loss = run_part(self.stages, run, lambda: self.job.loss(microbatch))
        if part == self.stages.num_parts - 1:
            self.outputs[part, microbatch] = [loss]
            return
        self.executor.note_passes(len(run.outgoing))
        message, tensors = Message(part, part + 1, microbatch), []
        self.outgoing_forms[message], self.outbox[message] = wire.describe(run.outgoing, tensors), tensors
        self.outputs[part, microbatch] = [tensor for tensor in tensors if tensor.requires_grad]

    def _backward(self, part: int, microbatch: int) -> None:
        outputs, inputs = self.outputs.pop((part, microbatch)), self.inputs.pop((part, microbatch))
        is_last = part == self.stages.num_parts - 1
        grads = None if is_last else self._take(Message(part + 1, part, microbatch))
        if outputs:
            torch.autograd.backward(outputs, grads)
        if part:
            sent = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs]
            self.outbox[Message(part, part - 1, microbatch)] = sent


def run_part(stages: Stages, run: Run, call: Callable[[], Any]) -> Any:
    """The call's result on the last part. Other parts leave theirs in `run.outgoing`."""
    stages.run = run
    # To count the passes, the first run goes on past its layers. On a GPU, some losses would die of NaNs there.
    filler = 0.0 if run.num_passes is None and not stages.scope.is_probing else torch.nan
    try:
        with stages.scope.setting(filler=filler):
            result = call()
    except Unwind:
        return None
    except Exception as error:
        # The user's code may reject the made-up values of a counting run.
        is_counting = run.num_passes is None and len(run.outgoing) == run.num_started > 0
        if not is_counting or isinstance(error, torch.OutOfMemoryError):
            raise
        return None
    finally:
        stages.run = None
    if not (run.is_past_layers if run.part == stages.num_parts - 1 else run.outgoing):
        raise RuntimeError("The forward pass did not reach the last layer of this pipeline stage.")
    return result
