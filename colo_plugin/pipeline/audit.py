"""Refuses a loss that needs more from an early stage than its output, such as an auxiliary loss left on a module.

The last stage cannot see what is missing. So an early stage goes on to the loss, on dummy values, and looks for routes
from that loss into its own layers. It does so in the first step, and later only while it has a reason: a script's
hook watches it, or a value with a graph has outlived its backward pass.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch
from torch import nn
from torch.autograd.graph import Node

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse
from colo_plugin.pipeline.routes import Trail, nodes_of, walk
from colo_plugin.tensor.deferred import Deferred

FIX = (
    "Only a layer's main output travels between pipeline stages, and not what it leaves on a module, returns beside "
    "that output or shows to a hook. Use tp_degree or zero_stage=3 instead of pp_degree, or read "
    "output_hidden_states=True or output_router_logits=True, which do travel. Detach a value that is only logged."
)
HOOKED = (
    "[colo] A forward hook watches a layer of an early pipeline stage. What it collects stays on that stage, so a loss "
    "goes without it even if it is detached or frozen. For a loss, read output_hidden_states=True."
)
MODEL_HOOKED = (
    "[colo] A forward hook on the model sees its output only on the last pipeline stage. On this rank it is skipped, "
    'or sees dummy values, so wandb.watch(log="all") logs no weights here. Use tp_degree or zero_stage=3, or read the '
    "weights in a callback, inside colo_plugin.gathered."
)
ONLY_USED = "Hook, or keep values from, only the layers that the loss uses, and put those on the last stage."
logger = logging.getLogger("colo_plugin")
_LIBRARIES = ("torch.", "transformers.", "peft.")


def from_layer(layer: int) -> str:
    return f"The loss uses a value from layer {layer} that does not pass through the later layers."


class Audit:
    """Decides which runs go on to the loss, and collects what they find until `conclude`."""

    def __init__(self, num_stages: int, num_virtual_stages: int) -> None:
        self.num_stages = num_stages
        self.num_virtual_stages = num_virtual_stages
        self.due: set[int] = set()  # virtual stages
        self.problem = ""
        self.has_side_route = False  # on the last stage, where it is right; earlier layers may well have one too
        self.had_side_route = False
        self.is_unverified = False
        self.has_custom_layers = False
        self.failure = ""  # of the loss function, on an early stage that keeps values
        self._warned_of: set[str] = set()

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            logger.warning(message)

    def _is_on_last_rank(self, virtual_stage: int) -> bool:
        return (virtual_stage + 1) % self.num_stages == 0

    def restart(self) -> None:
        """Dummy values would reach the last rank's logs, so the libraries' own layers are trusted there."""
        self.due = {v for v in range(self.num_virtual_stages) if self.has_custom_layers or not self._is_on_last_rank(v)}

    def add(self, layers: Sequence[nn.Module]) -> None:
        forwards = (type(module).forward for layer in layers for module in layer.modules())
        self.has_custom_layers |= not all(forward.__module__.startswith(_LIBRARIES) for forward in forwards)
        self.restart()

    def wants(self, trail: Trail, peers: Sequence[Group]) -> bool:
        """The rest of the loss function may hold collectives among `peers`, so they all go on, or none does."""
        is_wanted = trail.is_hooked or trail.virtual_stage in self.due
        for group in peers:
            is_wanted = group.any(is_wanted, "whether to inspect the loss")
        return is_wanted

    def note_model_hook(self, virtual_stage: int) -> None:
        if not self._is_on_last_rank(virtual_stage):
            self._warn_once("model hook", MODEL_HOOKED)

    def early_weight(self, node: Node) -> str:
        for param in getattr(node, "params", ()):
            if self.num_stages - 1 not in param.spec.pp_stages:
                return f"The loss uses a value made from {param.spec.name} that does not pass through the layers."
        return ""

    def on_early(self, value: torch.Tensor, trail: Trail) -> str:
        """The problem, if a loss used `value`. The run's later layers gave copies of its output, with no graph."""
        trail.is_inspected = True
        for node in walk(nodes_of(value), trail.is_in_layers):
            if (layer := trail.layer_of(node)) is not None:
                return from_layer(layer)
            if problem := self.early_weight(node):
                return problem
        return ""

    def on_last(self, value: torch.Tensor, trail: Trail) -> str:
        """The same on the last virtual stage, whose own layers may reach the loss by any route."""
        for node in walk(nodes_of(value), trail.is_in_layers):
            if trail.is_in_layers(node):
                self.has_side_route |= node._sequence_nr() not in trail.exits
            elif hasattr(node, "absent_layer"):
                # A model may stack all its layers' outputs, and then pick the last.
                if isinstance(value, Deferred) or value.isnan().any():
                    return from_layer(node.absent_layer)
            elif hasattr(node, "params") and node._sequence_nr() < trail.first_node:
                return "The loss uses a value that an earlier run of the layers left behind."
        return ""

    def note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def review(self, trails: Sequence[Trail]) -> None:
        """Call it once the pipeline has let go of these runs' graphs."""
        for virtual_stage in {trail.virtual_stage for trail in trails} - {self.num_virtual_stages - 1}:
            own = [trail for trail in trails if trail.virtual_stage == virtual_stage]
            is_hooked = any(trail.is_hooked for trail in own)
            if is_hooked:
                self._warn_once("layer hook", HOOKED)
            is_held = any(trail.is_held for trail in own)
            (self.due.add if is_held else self.due.discard)(virtual_stage)
            if (is_held or is_hooked) and not any(trail.is_inspected for trail in own):
                self.is_unverified = True
                for failure in filter(None, (trail.failure for trail in own)):
                    self.failure = f"The loss function fails on a stage that keeps values from its layers ({failure})."

    def conclude(self, group: Group) -> None:
        """Every rank of `group` calls it, and all raise if any has found a problem."""
        flags = [bool(self.problem), self.is_unverified, self.has_side_route]
        problem, self.problem = self.problem, ""
        failure, self.failure = self.failure, ""
        self.is_unverified = self.has_side_route = False
        has_problem, is_unverified, has_side_route = group.all_reduce_max(flags, "what the loss uses")
        if has_side_route and not self.had_side_route:
            self.had_side_route = True
            self.restart()
        if has_problem:
            refuse([f"{next(filter(None, group.all_gather_object(problem, 'what the loss uses')))} {FIX}"])
        if is_unverified and has_side_route:
            cause = max(group.all_gather_object(failure, "what the loss uses"))
            refuse([f"{cause or 'The loss has begun to use values that the layers leave behind.'} {ONLY_USED} {FIX}"])
        if failure:
            self._warn_once(
                "failure",
                f"[colo] {failure} The loss goes without them, which is right if they are only logged. {ONLY_USED}",
            )
