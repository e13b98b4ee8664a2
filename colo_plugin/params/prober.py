"""Runs a model on a few tokens to see what it does, and leaves no trace in it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.config import Refusal
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import restore_wrappers
from colo_plugin.params.structure import ModelStructure

TOKENS_A_RANK = 4
_RANDOMNESS = re.compile("drop|jitter|noise")
_PLAIN_VALUES = (int, float, torch.Tensor, type(None))


def first_tensor(tree: Any) -> torch.Tensor:
    return next(leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


class Failure(NamedTuple):
    reason: str
    is_refusal: bool  # the plugin's, and not an error in the model's own code


class Prober:
    """Its passes are those of training, under the same autocast and kernels, but with no dropout or recomputation."""

    def __init__(
        self, structure: ModelStructure, context: PassContext, world: Group, autocast_dtype: torch.dtype | None
    ) -> None:
        self.structure = structure
        self.context = context
        self.world = world
        self.autocast_dtype = autocast_dtype

    @contextmanager
    def sample(self, is_training: bool) -> Iterator[dict[str, Any]]:
        """Gives inputs for the model. Afterwards, its mode, buffers, counters and the random state are as before."""
        structure, device, dtype = self.structure, self.context.device, self.autocast_dtype
        assert structure.sample is not None
        with Patches() as patches:
            _set_mode(structure.root, is_training, patches)
            for module in structure.root.modules():
                _protect_state(module, patches)
                _make_deterministic(module, patches)
            rng = RngFork(device)
            rng.start(0)
            patches.on_undo(rng.end)
            autocast = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
            with self.context.using(is_probing=True), autocast:
                yield structure.sample(TOKENS_A_RANK * max(self.context.tp.size, 2), device)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Extra calls of a block in here add nothing to what the model collects, such as its routers' logits."""
        before = {key: list(values) for key, values in self.structure.recorded().items()}
        yield
        for key, values in self.structure.recorded().items():
            values[:] = before[key]

    def run(self, *, is_training: bool, with_graph: bool = False) -> torch.Tensor | Failure:
        """Every rank calls it. It gives the logits or hidden states, or on every rank why it failed on any."""
        output = torch.empty(0)
        failure = None
        try:
            # The graph is only looked at, so it keeps no tensors.
            forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.empty)
            with self.sample(is_training) as inputs, torch.set_grad_enabled(with_graph), forgetting:
                leaves = tree_leaves(self.structure.root(**inputs))
            output = next(leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim())
        except (CommunicationError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = Failure(str(error) or type(error).__name__, isinstance(error, Refusal))
        failures = filter(None, self.world.all_gather_object(failure, "the probe"))
        # Other ranks quote the first cause, so it is the shortest.
        return min(failures, key=lambda failure: len(failure.reason), default=output)


def _set_mode(root: nn.Module, is_training: bool, patches: Patches) -> None:
    """Through `train`, in which a model may swap its kernels."""
    modes = {module: module.training for module in root.modules()}

    def restore() -> None:
        root.train(modes[root])
        for module, was_training in modes.items():
            module.training = was_training
        restore_wrappers(modes)

    patches.on_undo(restore)
    root.train(is_training)
    restore_wrappers(modes)


def _protect_state(module: nn.Module, patches: Patches) -> None:
    """In training mode, a module may update running statistics or count its calls."""
    attributes = vars(module)
    patches.on_undo(partial(_restore_plain_values, attributes, dict(attributes)))
    patches.set(module, "_buffers", {name: b if b is None else b.clone() for name, b in module._buffers.items()})


def _restore_plain_values(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        if isinstance(attributes[name], _PLAIN_VALUES):
            del attributes[name]
    attributes.update({name: value for name, value in before.items() if isinstance(value, _PLAIN_VALUES)})


def _make_deterministic(module: nn.Module, patches: Patches) -> None:
    if vars(module).get("gradient_checkpointing"):
        patches.set(module, "gradient_checkpointing", False)
    for owner in (module, vars(module).get("config")):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_random = _RANDOMNESS.search(type(owner).__name__.lower() if name == "p" else name)
            if is_random and isinstance(value, float) and value > 0:
                patches.set(owner, name, 0.0)
