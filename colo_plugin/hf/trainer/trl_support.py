"""TRL's trainers load and run models inside their constructors, before a stock Trainer would."""

from __future__ import annotations

import copy
import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from colo_plugin.hf.options import ColoPlugin
from colo_plugin.hf.session import launched_processes

logger = logging.getLogger("colo_plugin")


def keep_loading_off_the_device(arguments: Any, is_given_a_name: bool) -> None:
    """In one process, TRL would load a model by name, or DPO's reference, straight onto the GPU."""
    loads = is_given_a_name or hasattr(arguments, "precompute_ref_log_probs")
    if loads and launched_processes() == 1 and hasattr(arguments, "model_init_kwargs"):
        arguments.model_init_kwargs = {"device_map": None} | (arguments.model_init_kwargs or {})


def with_offloading(plugin: ColoPlugin, args: Any) -> ColoPlugin:
    """A copy, if TRL's `activation_offloading` changes it: the script may give the same plugin to another Trainer."""
    if not getattr(args, "activation_offloading", False):
        return plugin
    plugin = copy.copy(plugin)
    plugin._settings = replace(plugin._settings, offload_activations=True)
    return plugin


class OffloadsActivations:
    """Keeps TRL from making its own offloading context, which would copy weights and hook the head.

    TRL reads its flag after the stock constructor has run. So the flag is off from there until TRL sets its context.
    """

    accelerator: Any
    args: Any
    model: Any
    _colo_hides_offloading = False

    def _colo_take_over_offloading(self) -> None:
        args = self.args
        if not getattr(args, "activation_offloading", False):
            return
        args.activation_offloading = False
        self._colo_hides_offloading = True
        if not self.accelerator.colo.driver.recomputes(self.model):
            # TRL's flag works by itself, and recomputation changes no result.
            args.gradient_checkpointing = True
            if hasattr(args, "activation_checkpointing"):
                args.activation_checkpointing = True
            if self.accelerator.is_main_process:
                logger.warning("[colo] activation_offloading=True turns on gradient checkpointing, which it needs.")

    @property
    def maybe_activation_offload_context(self) -> AbstractContextManager[Any]:
        return vars(self).get("maybe_activation_offload_context", nullcontext())

    @maybe_activation_offload_context.setter
    def maybe_activation_offload_context(self, context: AbstractContextManager[Any]) -> None:
        vars(self)["maybe_activation_offload_context"] = context
        if self._colo_hides_offloading:
            self._colo_hides_offloading = False
            self.args.activation_offloading = True


class ShardsBeforeScoring:
    """With no reference model, DPO precomputes its scores with the policy. This goes in front of TRL's own class."""

    accelerator: Any
    args: Any
    model: Any

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.args, "precompute_ref_log_probs", False):
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        return super().compute_ref_log_probs(*args, **kwargs)  # type: ignore[misc]
