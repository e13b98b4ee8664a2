"""Runs one part of a model by running all of the model's own forward.

Other parts' layers are stubs. The last stub before the part returns what the previous part's last layer returned, and
after the part's own last layer an exception unwinds the call.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.config import Refusal
from colo_plugin.ops.anatomy import Anatomy
from colo_plugin.ops.patches import Patches
from colo_plugin.ops.scope import Scope
from colo_plugin.pipeline.cut import Cut


class Unwind(BaseException):
    """Not an `Exception`, so that a user's `except Exception` lets it pass."""


@dataclass
class Run:
    """One call of the user's loss function, which may pass through the model more than once (as DPO does)."""

    part: int
    incoming: list[Any]  # one boundary for each pass
    num_passes: int | None  # `None` until the first run has shown it
    outgoing: list[Any] = field(default_factory=list)
    num_started: int = 0
    is_past_layers: bool = False
    fingerprint: torch.Tensor | None = None


class Stages:
    """The state that all cut models of a job share."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.num_parts = scope, 1
        self.run: Run | None = None
        self.mismatches: list[torch.Tensor] = []
        self.roots: dict[nn.Module, None] = {}
        scope.on_absent = self._check_absent

    def add(self, anatomy: Anatomy, cut: Cut, patches: Patches) -> None:
        self.num_parts, self.roots[anatomy.root] = cut.num_parts, None
        patches.undoers.append(partial(self.roots.pop, anatomy.root))
        for index, layer in enumerate(anatomy.layers):
            # Newer releases of transformers checkpoint inside `forward`, and older ones around it.
            patches.wrap(layer, "forward", partial(self._layer, anatomy, cut, index))

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for root in self.roots for parameter in root.parameters()]

    def switches(self) -> list[bool]:
        """What a loss function may turn off for one pass and on again after it."""
        return [*self.trainable(), *(root.training for root in self.roots)]

    def note_input(self, fingerprint: torch.Tensor | None) -> None:
        """Each pass carries a checksum of its tokens, or a stage that made up other ones would train in silence."""
        if self.run:
            self.run.is_past_layers, self.run.fingerprint = False, fingerprint

    def _check_absent(self, name: str) -> None:
        if run := self.run:
            is_first, is_last = run.part == 0, run.part == self.num_parts - 1
            if (is_first and not run.num_started) or (is_last and run.is_past_layers):
                raise Refusal(f"The model uses {name} on a pipeline stage that does not hold it.")

    def _layer(
        self, anatomy: Anatomy, cut: Cut, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        run = self.run
        if torch._C._current_graph_task_id() != -1:
            return forward(*args, **kwargs)
        if run is None:
            raise RuntimeError("Under a pipeline, call the model itself, as model(...), on every rank.")
        layer = anatomy.layers[index]
        is_recomputed = layer.training and getattr(layer, "gradient_checkpointing", False)
        if is_recomputed and self.scope.has_graph and not torch.is_grad_enabled():
            raise Refusal(
                "With this release of transformers, reentrant gradient checkpointing hides a stage's output from "
                "autograd. Set use_reentrant=False in gradient_checkpointing_kwargs, or upgrade transformers."
            )
        own = cut.layers_of(run.part)
        if index == 0:
            run.num_started, run.is_past_layers = run.num_started + 1, False
        if index < own.start:
            return self._before(run, anatomy, is_boundary=index == own.start - 1)
        if index >= own.stop:
            return run.outgoing[-1]["output"]
        if len(run.outgoing) >= run.num_started:
            raise Refusal("The model runs its layers out of order, or more than once in a pass.")
        output = self._run_own(forward, args, kwargs)
        if index == own.stop - 1:
            run.is_past_layers = True
            if run.part < self.num_parts - 1:
                recorded = {key: list(values) for key, values in anatomy.recorded().items()}
                if recorded.get("hidden_states") == []:  # the hook that adds the first one runs after this
                    recorded["hidden_states"] = [args[0]]
                run.outgoing.append({"output": output, "recorded": recorded, "fingerprint": run.fingerprint})
                if len(run.outgoing) == run.num_passes:
                    raise Unwind
        return output

    def _before(self, run: Run, anatomy: Anatomy, is_boundary: bool) -> Any:
        if run.num_started > len(run.incoming):
            raise Refusal(
                "The loss function passes through the model more often than it did in the first microbatch, or the "
                "model runs its layers more than once. A pipeline needs the same number of passes each time."
            )
        boundary = run.incoming[run.num_started - 1]
        if not is_boundary:
            return tree_map_only(torch.Tensor, _poison, boundary["output"])
        for key, values in anatomy.recorded().items():
            values[:] = boundary["recorded"][key]
        if run.fingerprint is not None:
            self.mismatches.append(run.fingerprint != boundary["fingerprint"])
        return tree_map_only(torch.Tensor, torch.clone, boundary["output"])  # the model may change it in place

    def _run_own(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.scope.is_probing:
            return forward(*args, **kwargs)
        shared = [value for value in (*args, *kwargs.values()) if isinstance(value, MutableMapping | list)]
        sizes = list(map(len, shared))
        if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in tree_leaves((args, kwargs))):
            raise Refusal("A layer takes an input that is computed from another stage's weights.")
        output = forward(*args, **kwargs)
        if sizes != list(map(len, shared)):
            raise Refusal("The layers pass state to each other through a shared container.")
        return output

    def check_inputs(self) -> None:
        mismatches, self.mismatches = self.mismatches, []
        if mismatches and torch.stack(mismatches).any():
            raise RuntimeError(
                "The pipeline stages ran the model on different tokens: the loss function draws them at random, or "
                "derives them from the model's output. Do that in the collator, or use tp_degree or zero_stage."
            )


def _poison(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0)
