"""Runs a model on a few tokens to see what it does, and leaves no trace in it."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.config import Refusal
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import restore_wrappers
from colo_plugin.params.structure import ModelStructure, lineage

TOKENS_A_RANK = 4
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_LIBRARIES = ("colo_plugin.", "torch.", "transformers.", "peft.")
_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)
_STATE = (int, float, str, tuple, torch.Tensor, type(None), *_CONTAINERS)


def first_tensor(tree: Any) -> torch.Tensor:
    return next(leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


class Failure(NamedTuple):
    """Why a probe's pass did not finish."""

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
    def sample(
        self, is_training: bool, layers_only: bool = False, is_placed: bool = True, is_seen: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Gives inputs for the model. Afterwards, its mode, buffers, counters and the random state are as before.

        A script's hooks on the model itself often count or log its batches, so they run only if the pass `is_seen`.
        """
        structure, device, dtype = self.structure, self.context.device, self.autocast_dtype
        assert structure.sample is not None
        with Patches() as patches:
            _set_mode(structure.root, is_training, is_placed, patches)
            if not is_seen:
                _hide_script_hooks(structure.root, patches)
            for name in {name for stack in structure.stacks for name in lineage(stack)} if layers_only else ():
                structure.modules[name].training = False
            for module in structure.root.modules():
                _protect_state(module, patches)
                _turn_off_dropout_and_recomputation(module, patches)
            structure.before_probe(patches)
            autocast = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
            with self.context.using(is_probing=True), autocast, RngFork(device).seeded(0):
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
        output = self._run(is_training, with_graph, layers_only=False)
        if is_training and isinstance(output, Failure) and not output.is_refusal:
            # In training mode, the code around the layers may insist on labels.
            return self._run(is_training, with_graph, layers_only=True)
        return output

    def _run(self, is_training: bool, with_graph: bool, layers_only: bool) -> torch.Tensor | Failure:
        output = self._try(is_training, with_graph, layers_only, is_seen=False)
        if isinstance(output, Failure) and self.world.any(_has_script_hooks(self.structure.root), "the probe's hooks"):
            return self._try(is_training, with_graph, layers_only, is_seen=True)  # one may supply an input
        return output

    def _try(self, is_training: bool, with_graph: bool, layers_only: bool, is_seen: bool) -> torch.Tensor | Failure:
        output = torch.empty(0)
        failure = None
        # The graph is only looked at, so it keeps no tensors.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_backward)
        try:
            sample = self.sample(is_training, layers_only, is_seen=is_seen)
            with sample as inputs, torch.set_grad_enabled(with_graph), forgetting:
                leaves = tree_leaves(self.structure.root(**inputs))
            output = next(leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim())
        except (CommunicationError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = Failure(str(error) or type(error).__name__, isinstance(error, Refusal))
        failures = filter(None, self.world.all_gather_object(failure, "the probe"))
        # Other ranks quote the first cause, so it is the shortest.
        return min(failures, key=lambda failure: len(failure.reason), default=output)


def _refuse_backward(_: object) -> NoReturn:
    raise RuntimeError(
        "The loss uses a value from the few tokens on which the plugin probed the model. If a hook collects values "
        "outside the model, clear them at the start of each step."
    )


def _is_the_scripts(hook: Any) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_LIBRARIES)


def _has_script_hooks(module: nn.Module) -> bool:
    return any(_is_the_scripts(hook) for name in _HOOK_TABLES for hook in getattr(module, name).values())


def _hide_script_hooks(module: nn.Module, patches: Patches) -> None:
    for name in _HOOK_TABLES:
        kept = OrderedDict((key, hook) for key, hook in getattr(module, name).items() if not _is_the_scripts(hook))
        patches.set(module, name, kept)


def _set_mode(root: nn.Module, is_training: bool, is_placed: bool, patches: Patches) -> None:
    """`eval()` is not called: in it, some models merge their adapters."""
    modules = list(root.modules())
    for module in modules:
        patches.set(module, "training", is_training and (module.training or not is_placed))
    # The first `train()` picks the run's kernels by the weights' device, so it waits until they are placed.
    if is_training and is_placed:
        root.train()
        restore_wrappers(modules)


def _protect_state(module: nn.Module, patches: Patches) -> None:
    """A module may update running statistics, count its calls, collect losses or install hooks."""
    attributes = vars(module)
    patches.on_undo(partial(_restore_attributes, attributes, dict(attributes)))
    patches.set(module, "_buffers", {name: b if b is None else b.clone() for name, b in module._buffers.items()})
    for name, value in attributes.items():
        if type(value) is torch.Tensor:
            attributes[name] = value.detach().clone().requires_grad_(value.requires_grad)
        elif type(value) in _CONTAINERS:
            patches.on_undo(partial(_refill, value, copy.copy(value)))


def _restore_attributes(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        if isinstance(attributes[name], _STATE):
            del attributes[name]
    attributes.update({name: value for name, value in before.items() if isinstance(value, _STATE)})


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _turn_off_dropout_and_recomputation(module: nn.Module, patches: Patches) -> None:
    """Other noise stays on, so a block that draws it on split features does not pass."""
    if vars(module).get("gradient_checkpointing"):
        patches.set(module, "gradient_checkpointing", False)
    for owner in (module, vars(module).get("config")):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            is_dropout = "drop" in (type(owner).__name__.lower() if name == "p" else name)
            if is_dropout and isinstance(value, float) and 0 < value <= 1:
                patches.set(owner, name, 0.0)
