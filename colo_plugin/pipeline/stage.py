"""Runs one virtual stage through the model's own forward, with stubs for the other stages' layers.

The other layers are stubs. The last stub before the stage returns what the previous stage's last layer returned, and
after the stage's own last layer an exception unwinds the call.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.config import Refusal
from colo_plugin.ops.tokens.shard import from_locals, to_locals
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure, is_within
from colo_plugin.pipeline.audit import FIX, Audit
from colo_plugin.pipeline.header import tensors_of
from colo_plugin.pipeline.partition import Partition
from colo_plugin.pipeline.routes import Trail, blank_like, next_node, poison

# What a loss function raises when it misses a value.
_PLAIN_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError, ZeroDivisionError)


class Unwind(BaseException):
    """Not an `Exception`, so that a user's `except Exception` lets it pass."""


@dataclass
class StageRun:
    """One call of the user's loss function, which may pass through the model more than once (as DPO does)."""

    virtual_stage: int
    incoming: list[Any]  # one boundary for each pass
    num_passes: int | None  # `None` until the first run has shown it
    peers: Sequence[Group] | None = None  # if the audit may send the run on to the loss: the ranks that then follow
    outgoing: list[Any] = field(default_factory=list)
    goes_on: bool = False  # past its last pass, on dummy values
    blank: Any = None  # what the earlier layers return
    dummy: Any = None  # what the later layers return
    num_started: int = 0
    is_past_layers: bool = False
    fingerprint: torch.Tensor | None = None
    leaves_probed_path: bool = False  # it has used a part of the model that text does not reach
    scope: ExitStack = field(default_factory=ExitStack)  # closed when the run ends
    trail: Trail = field(init=False)

    def __post_init__(self) -> None:
        self.trail = Trail(self.virtual_stage)


def with_gradients(boundaries: list[Any]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_of(boundaries) if tensor.requires_grad]


def boundary_payload(boundaries: list[Any]) -> dict[str, Any]:
    return {"passes": boundaries, "needs_grad": [tensor.requires_grad for tensor in tensors_of(boundaries)]}


def open_payload(payload: dict[str, Any]) -> list[Any]:
    for tensor, needs_grad in zip(tensors_of(payload["passes"]), payload["needs_grad"], strict=True):
        tensor.requires_grad_(needs_grad)
    return payload["passes"]


def take_gradients(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    grads = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs]
    for tensor in inputs:
        tensor.grad = None
    return grads


class _OuterBuffer(NamedTuple):
    """A buffer outside the layers. The code there runs in every virtual stage, but only one has real inputs."""

    module: nn.Module
    name: str
    virtual_stage: int


def _buffers_around_layers(
    structure: ModelStructure, partition: Partition, buffer_stages: Mapping[str, int]
) -> list[_OuterBuffer]:
    """Those that the rank which holds them could update twice, since it runs two virtual stages."""
    if partition.num_virtual_stages == partition.num_stages:
        return []
    found = []
    for path, pp_stage in buffer_stages.items():
        prefix, _, name = path.rpartition(".")
        module = structure.modules[prefix]
        if not is_within(path, next(iter(structure.stacks))) and name not in module._non_persistent_buffers_set:
            found.append(_OuterBuffer(module, name, partition.num_virtual_stages - 1 if pp_stage else 0))
    return found


class Stages:
    """The state that all partitioned models of a job share: which virtual stage is running, and on what."""

    def __init__(
        self,
        context: PassContext,
        num_stages: int,
        num_virtual_stages: int,
        is_watched: Callable[[Iterable[nn.Module]], bool],  # by a script's hook
    ) -> None:
        self.context = context
        self.is_watched = is_watched
        self.num_virtual_stages = num_virtual_stages
        self.audit = Audit(num_stages, num_virtual_stages)
        self.run: StageRun | None = None
        self.mismatches: list[torch.Tensor] = []
        self.roots: dict[nn.Module, list[_OuterBuffer]] = {}
        self.probed_absent: set[str] = set()  # other stages' weights that were shown not to matter here

    def add(
        self, structure: ModelStructure, partition: Partition, buffer_stages: Mapping[str, int], patches: Patches
    ) -> None:
        self.roots[structure.root] = _buffers_around_layers(structure, partition, buffer_stages)
        patches.on_undo(partial(self.roots.pop, structure.root))
        self.audit.add(structure.layers)
        for index, layer in enumerate(structure.layers):
            # Newer releases of transformers checkpoint inside `forward`, and older ones around it.
            wrap_forward(layer, Slot.PIPELINE_STAGE, partial(self._layer, structure, partition, index), patches)

    def call(self, run: StageRun, function: Callable[[], Any]) -> Any:
        """Its result on the last virtual stage. The others leave theirs in `run.outgoing`, and return a dummy."""
        self.run = run
        try:
            with self.context.using(on_absent=self._check_absent), run.scope:
                self._shield_buffers(run)
                if run.num_passes is None:  # to count the passes
                    self._go_on(run)
                result = function()
        except Unwind:
            return None
        except Exception as error:
            # The user's code may reject dummy values.
            is_done = run.goes_on and len(run.outgoing) == run.num_started >= (run.num_passes or 1)
            if is_done and not isinstance(error, torch.OutOfMemoryError | CommunicationError):
                run.trail.failure = f"{type(error).__name__}: {error}"
                return None
            if self.is_last(run) and run.is_past_layers and run.peers is not None and type(error) in _PLAIN_ERRORS:
                hint = "This rank ran only the last pipeline stage's layers, in case the loss needs a value of another."
                raise type(error)(f"{error}\n{hint} {FIX}") from error
            raise
        finally:
            self.run = None
        if not (run.is_past_layers if self.is_last(run) else run.outgoing):
            raise RuntimeError("The forward pass did not reach the last layer of this pipeline stage.")
        return result

    def _shield_buffers(self, run: StageRun) -> None:
        for module, name, virtual_stage in itertools.chain(*self.roots.values()):
            if virtual_stage != run.virtual_stage and (buffer := module._buffers.get(name)) is not None:
                run.scope.callback(operator.setitem, module._buffers, name, buffer)
                module._buffers[name] = buffer.clone()

    def _go_on(self, run: StageRun) -> None:
        run.goes_on = True
        run.scope.enter_context(self.context.using(filler=0.0))  # on a GPU, some losses would die of NaNs

    def is_last(self, run: StageRun) -> bool:
        return run.virtual_stage == self.num_virtual_stages - 1

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for root in self.roots for parameter in root.parameters()]

    def switches(self) -> list[bool]:
        """What a loss function may turn off for one pass and on again after it."""
        return [*self.trainable(), *(root.training for root in self.roots)]

    def note_input(self, fingerprint: torch.Tensor | None) -> None:
        """Each pass carries a checksum of its tokens, or a stage that made up other ones would train in silence."""
        if self.run:
            self.run.is_past_layers = False
            self.run.fingerprint = fingerprint

    def _check_absent(self, name: str) -> None:
        if run := self.run:
            is_before_layers = run.virtual_stage == 0 and not run.num_started
            if is_before_layers or (self.is_last(run) and run.is_past_layers):
                raise Refusal(f"The model uses {name} on a pipeline stage that does not hold it.{self._fix()}")
            if self.context.state.is_probing:
                self.probed_absent.add(name)
            elif run.virtual_stage and name not in self.probed_absent:
                run.leaves_probed_path = True

    def _fix(self) -> str:
        return "" if self.context.state.is_probing else " Use tp_degree or zero_stage=3 instead of pp_degree."

    def _layer(
        self,
        structure: ModelStructure,
        partition: Partition,
        index: int,
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        run = self.run
        if is_in_autograd():
            return forward(*args, **kwargs)
        if run is None:
            raise RuntimeError("Under a pipeline, call the model itself, as model(...), on every rank.")
        layer = structure.layers[index]
        is_recomputed = layer.training and getattr(layer, "gradient_checkpointing", False)
        if is_recomputed and self.context.state.has_graph and not torch.is_grad_enabled():
            raise Refusal(
                "With this release of transformers, reentrant gradient checkpointing hides a stage's output from "
                "autograd. Set use_reentrant=False in gradient_checkpointing_kwargs, or upgrade transformers."
            )
        own = partition.layers_of(run.virtual_stage)
        if index == 0:
            run.num_started += 1
            run.is_past_layers = False
        if index < own.start:
            return self._before(run, structure, index, is_boundary=index == own.start - 1)
        if index >= own.stop:
            # Each layer's own tensors, so that the model's output has the same places as on the last stage.
            return _each_tensor(torch.clone, run.dummy)
        if len(run.outgoing) >= run.num_started:
            raise Refusal("The model runs its layers out of order, or more than once in a pass.")
        first_node = next_node()
        output = self._run_own(run, forward, args, kwargs)
        run.trail.layers.append((index, range(first_node, next_node())))
        if index == own.start:
            run.trail.mark(args)
            run.trail.mark(output)
        if index < own.stop - 1:
            return output
        run.is_past_layers = True
        if self.is_last(run):
            run.trail.add_exits((output, structure.recorded()))
            return output
        return self._hand_on(run, structure, own, args, output)

    def _hand_on(self, run: StageRun, structure: ModelStructure, own: range, args: tuple[Any, ...], output: Any) -> Any:
        """After an early stage's last layer. If the run goes on, it does so with copies that have no graph."""
        recorded = {key: list(values) for key, values in structure.recorded().items()}
        if recorded.get("hidden_states") == []:  # the hook that adds the first one runs after this
            recorded["hidden_states"] = [args[0]]
        (own_output, own_recorded), layouts = zip(to_locals(output), to_locals(recorded), strict=True)
        plain_layouts = [[each and tuple(each) for each in part] for part in layouts]
        run.outgoing.append(
            {"output": own_output, "recorded": own_recorded, "layouts": plain_layouts, "fingerprint": run.fingerprint}
        )
        if run.peers is not None:
            run.trail.is_hooked |= self.is_watched(m for index in own for m in structure.layers[index].modules())
            if structure.root._forward_hooks and self.is_watched([structure.root]):
                self.audit.note_model_hook(run.virtual_stage)
            if len(run.outgoing) == 1 and self.audit.wants(run.trail, run.peers):
                self._go_on(run)
        if len(run.outgoing) == run.num_passes and not run.goes_on:
            raise Unwind
        for key, values in structure.recorded().items():
            values[:] = tree_map_only(torch.Tensor, _cut_off, recorded[key])
        run.dummy = tree_map_only(torch.Tensor, lambda tensor: _cut_off(tensor).clone(), output)
        return run.dummy

    def _before(self, run: StageRun, structure: ModelStructure, index: int, is_boundary: bool) -> Any:
        if run.num_started > len(run.incoming):
            raise Refusal(
                "The loss function passes through the model more often than it did in the first microbatch, or the "
                "model runs its layers more than once. A pipeline needs the same number of passes each time."
            )
        boundary = run.incoming[run.num_started - 1]
        output_layouts, recorded_layouts = boundary["layouts"]  # under cp, of the tokens
        group = self.context.tokens
        if not is_boundary:
            is_traced = self.is_last(run) and not self.context.state.is_probing
            if run.blank is None:
                run.blank = tree_map_only(torch.Tensor, blank_like, boundary["output"])
            blank = _each_tensor(lambda tensor: poison(tensor, index, is_traced), run.blank)
            return from_locals(blank, output_layouts, group)
        run.blank = None
        recorded = from_locals(boundary["recorded"], recorded_layouts, group)
        for key, values in structure.recorded().items():
            values[:] = recorded[key]
        if run.fingerprint is not None:
            self.mismatches.append(run.fingerprint != boundary["fingerprint"])
        output = tree_map_only(torch.Tensor, torch.clone, boundary["output"])  # the model may change it in place
        return from_locals(output, output_layouts, group)

    def _run_own(self, run: StageRun, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.context.state.is_probing or run.leaves_probed_path):
            return forward(*args, **kwargs)
        shared = [value for value in (*args, *kwargs.values()) if isinstance(value, MutableMapping | list)]
        sizes = list(map(len, shared))
        if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in tree_leaves((args, kwargs))):
            raise Refusal(f"A layer takes an input that is computed from another stage's weights.{self._fix()}")
        output = forward(*args, **kwargs)
        if sizes != list(map(len, shared)):
            raise Refusal(f"The layers pass state to each other through a shared container.{self._fix()}")
        return output

    def check_inputs(self) -> None:
        mismatches, self.mismatches = self.mismatches, []
        if mismatches and torch.stack(mismatches).any():
            raise RuntimeError(
                "The pipeline stages ran the model on different tokens: the loss function draws them at random, or "
                "derives them from the model's output. Do that in the collator, or use tp_degree or zero_stage. "
                "If you shard the data yourself, do it by replica: accelerator.process_index and num_processes. "
                "A forward pass needs every rank of the replica."
            )


def _each_tensor(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """For stubs, of which a stage runs many. Most layers return one tensor, and walking a tree takes far longer."""
    return function(tree) if isinstance(tree, torch.Tensor) else tree_map_only(torch.Tensor, function, tree)


def _cut_off(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
