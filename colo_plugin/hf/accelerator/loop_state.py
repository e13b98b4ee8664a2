"""`save_state` and `load_state` for a hand-written loop. Accelerate itself keeps all but the models and optimizer."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colo_plugin.checkpoint import folders
from colo_plugin.checkpoint.files import EARLIER, CheckpointError, read_torch
from colo_plugin.hf.models import saving

# What an earlier save, by the plugin or by stock accelerate, may have left in the same folder.
_STATE_FILES = (
    r"colo_optimizer(-\d+\.safetensors|\.json)|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|random_states_\d+\.pkl|optimizer\.bin"
)


@contextmanager
def _hiding_sharded_state(accelerator: Any) -> Iterator[None]:
    hidden = accelerator._models, accelerator._optimizers
    accelerator._models, accelerator._optimizers = [], []
    try:
        yield
    finally:
        accelerator._models, accelerator._optimizers = hidden


def _trained_models(accelerator: Any, folder: Path) -> Iterator[tuple[Any, Path]]:
    trained = [model for model in accelerator.colo.models.values() if any(p.spec.is_trainable for p in model.params)]
    return ((model, folder / f"model_{number}" if number else folder) for number, model in enumerate(trained))


def _numbered(accelerator: Any) -> dict[int, Path]:
    """The automatically named checkpoints."""
    found = Path(accelerator.project_dir, "checkpoints").glob("checkpoint_*")
    return {int(number): path for path in found if (number := path.name.removeprefix("checkpoint_")).isdigit()}


def save(accelerator: Any, output_dir: str | None, save_the_rest: Callable[[str], Any]) -> Any:
    mesh, project = accelerator.colo.ensure_mesh(), accelerator.project_configuration
    world, is_automatic = mesh.world, project.automatic_checkpoint_naming
    if not is_automatic and output_dir is None:
        raise ValueError("save_state needs an output_dir, or automatic_checkpoint_naming in the project configuration.")
    saving.wait_for_all_ranks(mesh, "save_state")
    automatic = f"{accelerator.project_dir}/checkpoints/checkpoint_{project.iteration}"
    folder = Path(automatic if is_automatic else output_dir or "")
    exists = world.broadcast_object(folder.exists(), "the checkpoint's folder")
    if exists and is_automatic:
        raise ValueError(f"{folder} already exists. Call load_state first, or set the project's iteration past it.")
    with folders.staged_within(folder, _STATE_FILES, world) if exists else folders.staged(folder, world) as draft:
        # Accelerate's own naming deletes old checkpoints before it writes the new one.
        project.automatic_checkpoint_naming = False
        try:
            with world.failing_together(f"writing {folder}"), _hiding_sharded_state(accelerator):
                save_the_rest(os.fspath(draft))
        finally:
            project.automatic_checkpoint_naming = is_automatic
        for model, its_folder in _trained_models(accelerator, draft):
            with world.failing_together(f"writing {folder}"):
                saving.save_model(model, its_folder)
        position = {
            "microbatches_into_step": accelerator.step % accelerator.gradient_accumulation_steps,
            "scheduler_repeats": [getattr(scheduler, "num_repeats", 1) for scheduler in accelerator._schedulers],
        }
        for optimizer in accelerator._optimizers[-1:]:
            optimizer.sharded.save(draft, position)
    with world.failing_together(f"deleting old checkpoints from {folder.parent}"):
        if is_automatic and project.total_limit and world.index == 0:
            older = [path for _, path in sorted(_numbered(accelerator).items()) if path != folder]
            for path in older[: max(len(older) + 1 - project.total_limit, 0)]:
                folders.discard(path)
    return folder


def load(accelerator: Any, load_the_rest: Callable[[], Any], is_strict: bool = True) -> None:
    mesh, project = accelerator.colo.ensure_mesh(), accelerator.project_configuration
    world, optimizers, about = mesh.world, accelerator._optimizers[-1:], dict[str, Any]()
    saving.wait_for_all_ranks(mesh, "load_state")
    with world.failing_together("clearing an interrupted save"):
        if project.automatic_checkpoint_naming and world.index == 0:
            folders.recover(Path(accelerator.project_dir, "checkpoints"))

    def load_ours(_: Any, input_dir: str) -> None:
        folder = Path(input_dir)
        with world.failing_together(f"opening {folder}"):
            if world.index == 0:
                folders.finish_moving(folder, _STATE_FILES)
        for number in range(len(accelerator._schedulers)):
            read_torch(folder / (f"scheduler_{number}.bin" if number else "scheduler.bin"))
        for model, its_folder in _trained_models(accelerator, folder):
            saving.load_model(model, its_folder)
        for optimizer in optimizers:
            about.update(optimizer.sharded.load(folder, "optimizer.bin"))
        about.setdefault("num_ranks", len(list(folder.glob("random_states_*.pkl"))))
        random_states = folder / f"random_states_{world.index}.pkl"
        if world.index < about["num_ranks"] and not zipfile.is_zipfile(random_states):  # accelerate would skip it
            raise CheckpointError(f"{random_states} is missing or truncated. {EARLIER}")

    with _hiding_sharded_state(accelerator), accelerator.register_load_state_pre_hook(load_ours):
        load_the_rest()
    # Accelerate keeps this count with each rank's random state, which new ranks lack.
    accelerator.step = about.get(
        "microbatches_into_step", world.broadcast_object(accelerator.step, "the count of microbatches")
    )
    repeats = about.get("scheduler_repeats", [about["num_ranks"]] * len(accelerator._schedulers))
    for scheduler, before in zip(accelerator._schedulers, repeats, strict=False):
        _keep_pace(scheduler, before)
    if project.automatic_checkpoint_naming and (numbered := _numbered(accelerator)):
        project.iteration = max(project.iteration, max(numbered) + 1)


def _keep_pace(prepared: Any, before: int) -> None:
    """Accelerate advances a schedule once for each replica, and their number may have changed since the save."""
    scheduler, now = prepared.scheduler, getattr(prepared, "num_repeats", before)
    if before in (0, now) or not prepared.step_with_optimizer:
        return
    lambdas = getattr(scheduler, "lr_lambdas", None)
    # A LambdaLR's horizon is not in its state, and scripts scale it with the replicas. All others' is.
    if lambdas and scheduler.base_lrs[0] * lambdas[0](scheduler.last_epoch) != scheduler.get_last_lr()[0]:
        scheduler.last_epoch = scheduler.last_epoch * now // before
    else:
        prepared.num_repeats = before
