"""`save_state` and `load_state` for a hand-written loop. Accelerate itself keeps all but the models and optimizer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from colo_plugin.checkpoint.files import staged
from colo_plugin.checkpoint.optimizer_state import INDEX_NAME
from colo_plugin.hf import saving


@contextmanager
def _hiding_sharded_state(accelerator: Any) -> Iterator[None]:
    hidden = accelerator._models, accelerator._optimizers
    accelerator._models, accelerator._optimizers = [], []
    try:
        yield
    finally:
        accelerator._models, accelerator._optimizers = hidden


def _trained_models(accelerator: Any, folder: Path) -> Iterator[tuple[Any, Path]]:
    trained = [model for model in accelerator.colo.models.values() if any(w.is_trainable for w in model.weights)]
    return ((model, folder / f"model_{number}" if number else folder) for number, model in enumerate(trained))


def save(accelerator: Any, output_dir: str | None, save_the_rest: Callable[[str | None], Any]) -> str:
    world = accelerator.colo.topology.world
    is_named = output_dir is not None and not accelerator.project_configuration.automatic_checkpoint_naming
    # An existing folder may hold the user's other files, so it is written in place, with the index last.
    is_new = world.share(is_named and not os.path.exists(output_dir or ""), "the checkpoint's folder")
    with staged(Path(output_dir or ""), world) if is_new else nullcontext(output_dir) as draft:
        with _hiding_sharded_state(accelerator):
            folder = Path(save_the_rest(draft and os.fspath(draft)))
        if world.index == 0:
            (folder / INDEX_NAME).unlink(missing_ok=True)
        for model, its_folder in _trained_models(accelerator, folder):
            saving.save_model(model, its_folder)
        for optimizer in accelerator._optimizers[-1:]:
            optimizer.sharded.save(folder, {})
    return os.fspath(output_dir or folder) if is_new else os.fspath(folder)


def load(accelerator: Any, load_the_rest: Callable[[], Any]) -> None:
    optimizers = accelerator._optimizers[-1:]

    def load_ours(_: Any, folder: str) -> None:
        for model, its_folder in _trained_models(accelerator, Path(folder)):
            saving.load_model(model, its_folder)
        for optimizer in optimizers:
            optimizer.sharded.load(Path(folder), "optimizer.bin")

    with _hiding_sharded_state(accelerator), accelerator.register_load_state_pre_hook(load_ours):
        load_the_rest()
