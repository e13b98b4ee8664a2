"""Sends the hidden states that gradient checkpointing saves to the stash, through saved-tensor hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.activations.stash import Stash, is_dense
from colo_plugin.config import refuse
from colo_plugin.params.module_view import params_within
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.recomputation import wrap_checkpoints
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure
from colo_plugin.tensor.saved import Unpack, pack_as_it_is

_NO_CHECKPOINTING = (
    "offload_activations moves what gradient checkpointing keeps, and this model trains without it. Set "
    "gradient_checkpointing=True or call model.gradient_checkpointing_enable(), or remove offload_activations."
)


def _is_checkpointed(module: nn.Module) -> bool:
    return bool(vars(module).get("gradient_checkpointing"))


def _checkpoints_in_forward(layer: nn.Module) -> bool:
    """Older releases of transformers do it around the layer's call, and older models in the loop over the layers."""
    return hasattr(type(layer), "gradient_checkpointing") and type(layer).__call__ is nn.Module.__call__


def _is_here(module: nn.Module) -> bool:
    params = params_within(module)
    return not params or any(param.storage is not None for param in params)


class Offloader:
    """Puts hooks just outside each checkpoint. They see what it saves, and its own hooks hide all the rest."""

    def __init__(self, stash: Stash, context: PassContext) -> None:
        self.stash = stash
        self.context = context
        self._models: list[ModelStructure] = []
        self._has_found_checkpointing = False
        self._is_saving = False

    def install(self, structure: ModelStructure, patches: Patches) -> None:
        self._models.append(structure)
        patches.on_undo(partial(self._models.remove, structure))
        layers = {layer for stack in structure.stacks.values() for layer in stack if _checkpoints_in_forward(layer)}
        for layer in layers:
            # A compiled layer has its checkpoint inside its graph, where no hook can go.
            wrap_forward(layer, Slot.OFFLOAD, partial(self._run_layer, layer), patches)
        flagged = (module for module in structure.modules.values() if hasattr(module, "gradient_checkpointing"))
        others = [module for module in flagged if module not in layers and _is_here(module)]
        for name in structure.above_layers:
            module = structure.modules[name]
            patches.wrap(module, "_call_impl", partial(self._call_model, module, others))

    def _call_model(
        self, model: nn.Module, others: list[nn.Module], call: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.context.is_running or self.context.state.is_probing or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if model.training:
            self._require_checkpointing()
        with Patches() as patches:
            wrap_checkpoints(others, patches, self._run_checkpoint)
            return call(*args, **kwargs)

    def _require_checkpointing(self) -> None:
        """At the first pass of training, since a script may turn it on after the model is sharded."""
        if not self._has_found_checkpointing:
            modules = (module for structure in self._models for module in structure.modules.values())
            self._has_found_checkpointing = any(map(_is_checkpointed, modules))
            refuse([] if self._has_found_checkpointing else [_NO_CHECKPOINTING])

    def _run_layer(self, layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not (layer.training and _is_checkpointed(layer)):
            return forward(*args, **kwargs)
        return self._run(partial(forward, *args, **kwargs), args, kwargs.values())

    def _run_checkpoint(self, checkpoint: Forward, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(partial(checkpoint, function, *args, **kwargs), args, ())

    def _run(self, call: Callable[[], Any], args: tuple[Any, ...], named: Iterable[Any]) -> Any:
        has_hidden = bool(args) and isinstance(args[0], torch.Tensor)
        if self._is_saving or is_in_autograd() or not (has_hidden and torch.is_grad_enabled()):
            return call()
        shared = (leaf for leaf in tree_leaves((args[1:], list(named))) if _is_plain(leaf))
        self._is_saving = True
        try:
            with torch.autograd.graph.saved_tensors_hooks(_Packer(self.stash, args[0], shared), _unpack):
                return call()
        finally:
            self._is_saving = False


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided


class _Packer:
    """The pack hook of one layer's call. Autograd keeps it as long as the graph, so it refers to no tensor."""

    def __init__(self, stash: Stash, hidden: torch.Tensor, shared: Iterable[torch.Tensor]) -> None:
        self.stash = stash
        # The checkpoint may get only this rank's share of the tokens.
        self.form = (hidden.dim(), hidden.shape[-1:], hidden.device)
        # Masks and position tables serve every layer, so a copy of them would free nothing.
        self.shared = {id(tensor.untyped_storage()) for tensor in shared}
        # Only the innermost hooks apply, and ZeRO's must still get the weights that a compiled layer saves.
        self.outer = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def __call__(self, tensor: torch.Tensor) -> Unpack:
        if self._is_hidden_state(tensor):
            return partial(self.stash.restore, self.stash.save(tensor))
        if self.outer is not None:
            pack, unpack = self.outer
            return partial(unpack, pack(tensor))
        return pack_as_it_is(tensor)

    def _is_hidden_state(self, tensor: torch.Tensor) -> bool:
        if not _is_plain(tensor) or (tensor.dim(), tensor.shape[-1:], tensor.device) != self.form:
            return False
        key = id(tensor.untyped_storage())
        return key not in self.shared and key not in self.stash.device.entries and is_dense(tensor)


def _unpack(packed: Unpack) -> torch.Tensor:
    """Not ZeRO's, which knows its own hooks by that function."""
    return packed()
