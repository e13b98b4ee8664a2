"""Which of a Trainer's scripts can do without their checkpoint until it has been written in the background."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from transformers import Trainer

_OPT_IN = "supports_async_save"
# Their `on_save` only uploads the folder, and their Trainers do not touch it once it is saved.
_KNOWN_MODULES = ("colo_plugin.", "transformers.", "trl.trainer.")
_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")


def _own_methods(instance: Any, names: tuple[str, ...]) -> Iterator[str]:
    if getattr(instance, _OPT_IN, False):
        return
    yield from (f"{type(instance).__name__}.{name}" for name in names if name in vars(instance))
    for kind in type(instance).__mro__:
        if not kind.__module__.startswith(_KNOWN_MODULES):
            yield from (f"{kind.__name__}.{name}" for name in names if name in vars(kind))


def reasons_to_block(trainer: Trainer) -> list[str]:
    """Unknown code may read the folder, or add the live model's state to it, as soon as the save returns."""
    methods = list(_own_methods(trainer, _SAVING_METHODS))
    for callback in trainer.callback_handler.callbacks:
        methods += _own_methods(callback, ("on_save",))
    reasons = [
        f"{method} may need the checkpoint's files at once. If it does not, set `{_OPT_IN} = True` on its class."
        for method in methods
    ]
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        reasons.append("Each checkpoint is pushed to the Hub as it is saved. Set hub_strategy='end'.")
    return reasons
