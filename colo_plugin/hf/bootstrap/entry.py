"""Gives `Trainer` and `Accelerator` a `plugins=` argument. Only instances that use the plugin change class.

It is imported while those libraries may be half imported, so it imports nothing of theirs until it is called.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from colo_plugin.config import launch_section
from colo_plugin.hf import generation_batch
from colo_plugin.hf.options import ColoPlugin

_ONLINE_TRAINERS = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "trl.trainer.distillation_trainer")


def patch(module: ModuleType) -> None:
    base: Any = module.Trainer if module.__name__.startswith("transformers") else module.Accelerator
    if "_colo_base" in vars(base):
        return
    base._colo_base = base
    if base.__name__ == "Accelerator":
        base.prepare_model = _gathering_first(base.prepare_model)
    else:
        generation_batch.note_what_is_given(module.TrainingArguments)
    if base.__name__ == "Trainer" and launch_section() is not None:
        from colo_plugin.hf.arguments import count_replicas

        count_replicas()  # scripts read their arguments before they make a Trainer
    pending = [base]
    while pending:
        _accept_plugins(kind := pending.pop())
        pending += kind.__subclasses__()

    def accept_in_later_subclass(kind: type, **kwargs: Any) -> None:
        super(base, kind).__init_subclass__(**kwargs)
        _accept_plugins(kind)

    base.__init_subclass__ = classmethod(accept_in_later_subclass)


def _accept_plugins(kind: Any) -> None:
    if (init := vars(kind).get("__init__")) is None or vars(kind).get("_colo_is_mixin"):
        return

    @functools.wraps(init)
    def init_with_plugins(self: Any, /, *args: Any, plugins: Any = None, **kwargs: Any) -> None:
        if not hasattr(self, "_colo_plugin") and (plugin := _pick(plugins)):
            self._colo_plugin = plugin
            self.__class__ = _with_mixin(self.__class__)
            self._colo_before_init(args, kwargs)
        elif kind is kind._colo_base and kind.__name__ == "Trainer" and not hasattr(self, "_colo_plugin"):
            _start_stock_trainer(self, args, kwargs)
        init(self, *args, **kwargs)
        if kind is kind._colo_base and hasattr(self, "_colo_plugin"):
            self._colo_after_init()

    kind.__init__ = init_with_plugins


def _start_stock_trainer(trainer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Its arguments and its model may have served a Trainer with the plugin."""
    from colo_plugin.hf.arguments import hand_over
    from colo_plugin.hf.trainer import accumulation

    hand_over(trainer, (*args, *kwargs.values()), None)
    if (arguments := args[1] if len(args) > 1 else kwargs.get("args")) is not None:
        accumulation.restore(arguments)
    _hand_to_stock(trainer, args[0] if args else kwargs.get("model"))


def _gathering_first(prepare_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare_model)
    def prepare_plain_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        _hand_to_stock(self, model)
        return prepare_model(self, model, *args, **kwargs)

    return prepare_plain_model


def _hand_to_stock(user: Any, model: Any) -> None:
    """A Trainer or Accelerator without the plugin may be given a model that an earlier one sharded."""
    sharing = sys.modules.get("colo_plugin.hf.sharing")  # nothing is sharded before that is imported
    if sharing and not hasattr(user, "_colo_plugin") and hasattr(model, "modules"):
        sharing.hand_to_stock(model)


def _pick(plugins: Any) -> Any:
    if not plugins and launch_section() is None:
        return None
    if not plugins:
        return ColoPlugin()
    if not isinstance(plugins, list | tuple) or len(plugins) != 1 or not isinstance(plugins[0], ColoPlugin):
        raise TypeError(f"plugins must be a list of one ColoPlugin, such as [ColoPlugin()], not {plugins!r}.")
    return plugins[0]


@functools.cache
def _with_mixin(kind: Any) -> type:
    """The mixin sits just above the library's class, so a subclass's overrides still run first."""
    if kind._colo_base.__name__ == "Trainer":
        from colo_plugin.hf.trainer.trainer import ColoTrainer as Mixin
    else:
        from colo_plugin.hf.accelerator.accelerator import ColoAccelerator as Mixin
    bases: tuple[type, ...] = (Mixin,) if kind is kind._colo_base else (kind, Mixin)
    if hasattr(kind, "compute_ref_log_probs"):
        from colo_plugin.hf.trainer.trl_support import ShardsBeforeScoring

        bases = (ShardsBeforeScoring, *bases)
    if any(base.__module__ in _ONLINE_TRAINERS for base in kind.__mro__):
        from colo_plugin.hf.trainer.online import SamplesByReplica

        bases = (SamplesByReplica, *bases)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
