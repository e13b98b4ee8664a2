"""Runs one virtual stage of a model by running all of the model's own forward.

The other layers are stubs. The last stub before the stage returns what the previous stage's last layer returned, and
after the stage's own last layer an exception unwinds the call.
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
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure
from colo_plugin.pipeline.partition import Partition


class Unwind(BaseException):
    """Not an `Exception`, so that a user's `except Exception` lets it pass."""


@dataclass
class StageRun:
    """One call of the user's loss function, which may pass through the model more than once (as DPO does)."""

    virtual_stage: int
    incoming: list[Any]  # one boundary for each pass
    num_passes: int | None  # `None` until the first run has shown it
    outgoing: list[Any] = field(default_factory=list)
    num_started: int = 0
    is_past_layers: bool = False
    fingerprint: torch.Tensor | None = None
    leaves_probed_path: bool = False  # it has used a part of the model that text does not reach


class Stages:
    """The state that all partitioned models of a job share: which virtual stage is running, and on what."""

    def __init__(self, context: PassContext, num_virtual_stages: int) -> None:
        self.context = context
        self.num_virtual_stages = num_virtual_stages
        self.run: StageRun | None = None
        self.mismatches: list[torch.Tensor] = []
        self.roots: dict[nn.Module, None] = {}
        self.probed_absent: set[str] = set()  # other stages' weights that were shown not to matter here

    def add(self, structure: ModelStructure, partition: Partition, patches: Patches) -> None:
        self.roots[structure.root] = None
        patches.on_undo(partial(self.roots.pop, structure.root))
        for index, layer in enumerate(structure.layers):
            # Newer releases of transformers checkpoint inside `forward`, and older ones around it.
            wrap_forward(layer, Slot.PIPELINE_STAGE, partial(self._layer, structure, partition, index), patches)

    def call(self, run: StageRun, function: Callable[[], Any]) -> Any:
        """Its result on the last virtual stage. The others leave theirs in `run.outgoing`."""
        self.run = run
        # To count the passes, the first run goes on past its layers. On a GPU, some losses would die of NaNs there.
        filler = 0.0 if run.num_passes is None and not self.context.state.is_probing else torch.nan
        try:
            with self.context.using(filler=filler, on_absent=self._check_absent):
                result = function()
        except Unwind:
            return None
        except Exception as error:
            # The user's code may reject the made-up values of a counting run.
            is_counting = run.num_passes is None and len(run.outgoing) == run.num_started > 0
            if not is_counting or isinstance(error, torch.OutOfMemoryError):
                raise
            return None
        finally:
            self.run = None
        if not (run.is_past_layers if self._is_last(run) else run.outgoing):
            raise RuntimeError("The forward pass did not reach the last layer of this pipeline stage.")
        return result

    def _is_last(self, run: StageRun) -> bool:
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
            if is_before_layers or (self._is_last(run) and run.is_past_layers):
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
            return self._before(run, structure, is_boundary=index == own.start - 1)
        if index >= own.stop:
            return run.outgoing[-1]["output"]
        if len(run.outgoing) >= run.num_started:
            raise Refusal("The model runs its layers out of order, or more than once in a pass.")
        output = self._run_own(run, forward, args, kwargs)
        if index == own.stop - 1:
            run.is_past_layers = True
            if not self._is_last(run):
                recorded = {key: list(values) for key, values in structure.recorded().items()}
                if recorded.get("hidden_states") == []:  # the hook that adds the first one runs after this
                    recorded["hidden_states"] = [args[0]]
                run.outgoing.append({"output": output, "recorded": recorded, "fingerprint": run.fingerprint})
                if len(run.outgoing) == run.num_passes:
                    raise Unwind
        return output

    def _before(self, run: StageRun, structure: ModelStructure, is_boundary: bool) -> Any:
        if run.num_started > len(run.incoming):
            raise Refusal(
                "The loss function passes through the model more often than it did in the first microbatch, or the "
                "model runs its layers more than once. A pipeline needs the same number of passes each time."
            )
        boundary = run.incoming[run.num_started - 1]
        if not is_boundary:
            return tree_map_only(torch.Tensor, _poison, boundary["output"])
        for key, values in structure.recorded().items():
            values[:] = boundary["recorded"][key]
        if run.fingerprint is not None:
            self.mismatches.append(run.fingerprint != boundary["fingerprint"])
        return tree_map_only(torch.Tensor, torch.clone, boundary["output"])  # the model may change it in place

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
                "derives them from the model's output. Do that in the collator, or use tp_degree or zero_stage."
            )


def _poison(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0)
