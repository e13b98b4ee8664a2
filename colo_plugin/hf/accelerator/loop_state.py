"""`save_state` and `load_state` for a hand-written loop. Accelerate itself keeps all but models and optimizers."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from colo_plugin.checkpoint import background, checksums, edits, folders
from colo_plugin.checkpoint.files import EARLIER, CheckpointError, read_json, read_torch, replacing
from colo_plugin.checkpoint.optimizer_state import INDEX_NAME
from colo_plugin.checkpoint.writer import Writer, writing_checkpoint
from colo_plugin.comm.group import Group
from colo_plugin.engine.model import ShardedModel
from colo_plugin.engine.optimizer_checkpoint import OptimizerCheckpoint
from colo_plugin.hf.accelerator import state_models
from colo_plugin.hf.accelerator.attendance import Attendance
from colo_plugin.hf.accelerator.optimizers import is_stale
from colo_plugin.params.patches import Patches

logger = logging.getLogger("colo_plugin")
# What an earlier save, by the plugin or by stock accelerate, may have left in the same folder.
_SHARED_FILES = (
    r"colo_optimizer(-\d+\.safetensors|\.json)|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|optimizer(_\d)?\.bin|model_\d\.safetensors"
)
_STATE_FILES = rf"{_SHARED_FILES}|random_states_\d+\.pkl"


@contextmanager
def _hiding_sharded_state(accelerator: Any) -> Iterator[None]:
    with Patches() as patches:
        for name in ("_models", "_optimizers", "_save_model_state_pre_hook", "_load_model_state_pre_hook"):
            patches.set(accelerator, name, type(getattr(accelerator, name))())
        yield


def _models(accelerator: Any) -> list[ShardedModel]:
    return [accelerator.colo.models[model] for model in accelerator._models if model in accelerator.colo.models]


def _optimizers(accelerator: Any) -> list[OptimizerCheckpoint]:
    """Without those of a model that was gathered since."""
    return [OptimizerCheckpoint(optimizer.sharded) for optimizer in accelerator._optimizers if not is_stale(optimizer)]


def _optimizer_folder(folder: Path, number: int) -> Path:
    return folder / f"optimizer_{number}" if number else folder


def _numbered(parent: Path) -> dict[int, Path]:
    """The automatically named checkpoints."""
    found = parent.glob("checkpoint_*")
    return {int(number): path for path in found if (number := path.name.removeprefix("checkpoint_")).isdigit()}


def save(accelerator: Any, output_dir: str | None, save_the_rest: Callable[[str], Any]) -> Any:
    mesh, engine, project = accelerator.colo.ensure_mesh(), accelerator.colo.engine, accelerator.project_configuration
    if not project.automatic_checkpoint_naming and output_dir is None:
        raise ValueError("save_state needs an output_dir, or automatic_checkpoint_naming in the project configuration.")
    background.wait()
    attendance = None
    if engine and mesh.world.size > 1 and not mesh.dims.splits_weights and engine.store.zero_stage == 0:
        name = "" if project.automatic_checkpoint_naming else os.path.abspath(output_dir or "")
        attendance = Attendance(mesh, engine.context.state.num_updates, name)
    is_together = attendance is None or attendance.is_complete()
    if is_together:
        mesh.world.require_all("save_state")
        project.iteration = mesh.world.broadcast_object(project.iteration, "the checkpoint's number")
    automatic = f"{accelerator.project_dir}/checkpoints/checkpoint_{project.iteration}"
    folder = Path(automatic if project.automatic_checkpoint_naming else output_dir or "")
    if attendance is None or is_together:
        writer = accelerator.colo.snapshot_writer() if engine and accelerator.colo.given.async_save else Writer()
        _write_checkpoint(accelerator, folder, save_the_rest, mesh.world, writer)
    elif mesh.world.index == 0:
        _write_alone(accelerator, folder, save_the_rest, attendance)
    elif attendance.have_others_left:
        _write_own_part(accelerator, folder, save_the_rest, Group.alone())
    else:
        _write_late(accelerator, folder, save_the_rest, attendance)
    accelerator.colo_signal.saved_to = folder.resolve()
    return folder


def _write_alone(accelerator: Any, folder: Path, save_the_rest: Callable[[str], Any], attendance: Attendance) -> None:
    written = ""
    attendance.announce_start()
    try:
        if attendance.have_others_left:  # they may be about to make it, and it must then not be replaced
            folder.mkdir(parents=True, exist_ok=True)
        _write_checkpoint(accelerator, folder, save_the_rest, Group.alone(), Writer(), attendance.have_others_left)
        written = os.fspath(folder)
    finally:
        attendance.announce_folder(written)


def _write_late(accelerator: Any, folder: Path, save_the_rest: Callable[[str], Any], attendance: Attendance) -> None:
    """The hooks run at once, since the main process's may wait for them."""
    with tempfile.TemporaryDirectory() as scratch:
        _write_own_part(accelerator, Path(scratch), save_the_rest, Group.alone())
        if attendance.wait_for_folder() == os.fspath(folder):
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                _copy_if_absent(path, folder / path.relative_to(scratch))


def _copy_if_absent(source: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as old, replacing(target) as new:
            shutil.copyfileobj(old, new)


def _write_own_part(
    accelerator: Any, folder: Path, save_the_rest: Callable[[str], Any], world: Group
) -> list[int | None]:
    """What each process does on stock too. Returns the weights that the hooks left."""
    hooks = list(accelerator._save_model_state_pre_hook.values())
    left = state_models.run_save_hooks(_models(accelerator), hooks, folder, world)
    with world.failing_together(f"writing {folder.name}"), _hiding_sharded_state(accelerator), Patches() as patches:
        # Accelerate's own naming deletes old checkpoints before it writes the new one.
        patches.set(accelerator.project_configuration, "automatic_checkpoint_naming", False)
        save_the_rest(os.fspath(folder))
    return left


def _write_checkpoint(
    accelerator: Any,
    folder: Path,
    save_the_rest: Callable[[str], Any],
    world: Group,
    writer: Writer,
    has_others_files: bool = False,
) -> None:
    project, optimizers = accelerator.project_configuration, _optimizers(accelerator)
    is_automatic = project.automatic_checkpoint_naming
    if world.index == 0 and len(_models(accelerator)) < len(accelerator._models):
        logger.warning(f"[colo] {folder} leaves out a model that was gathered since it was prepared. Prepare it again.")
    exists = world.broadcast_object(folder.exists(), "the checkpoint's folder")
    if exists and is_automatic and not has_others_files:
        raise ValueError(f"{folder} already exists. Call load_state first, or set the project's iteration past it.")
    stale = _SHARED_FILES if has_others_files else _STATE_FILES
    rotate = partial(_rotate, folder.absolute(), project.total_limit if is_automatic else None)
    with writing_checkpoint(folder, world, writer, rotate, stale) as draft:
        left = _write_own_part(accelerator, draft, save_the_rest, world)
        state_models.save(_models(accelerator), left, draft, world, writer)
        position = {
            "microbatches_into_step": accelerator.step % accelerator.gradient_accumulation_steps,
            "scheduler_repeats": [getattr(scheduler, "num_repeats", 1) for scheduler in accelerator._schedulers],
            "num_optimizers": len(optimizers),
        }
        for number, optimizer in enumerate(optimizers):
            with world.failing_together(f"writing {folder}"):
                _optimizer_folder(draft, number).mkdir(exist_ok=True)
            optimizer.save(_optimizer_folder(draft, number), position, world, writer)


def _rotate(newest: Path, limit: int | None) -> None:
    if limit:
        older = [path for _, path in sorted(_numbered(newest.parent).items()) if path != newest]
        for path in older[: max(len(older) + 1 - limit, 0)]:
            folders.discard(path)


def _is_from_first_release(folder: Path) -> bool:
    """It saved only the trained models, and only the newest optimizer. With no optimizer, nothing tells."""
    if (folder / INDEX_NAME).exists():
        return "num_optimizers" not in read_json(folder / INDEX_NAME)
    return not (folder / "optimizer.bin").exists()


def _load_optimizers(optimizers: list[OptimizerCheckpoint], folder: Path) -> dict[str, Any]:
    """Returns what the first one's index says about the run."""
    indexes = []
    for number, optimizer in enumerate(optimizers):
        stock_name = os.path.abspath(folder / f"optimizer_{number}.bin") if number else "optimizer.bin"
        indexes.append(optimizer.load(_optimizer_folder(folder, number), stock_name))
    return indexes[0] if indexes else {}


def load(accelerator: Any, load_the_rest: Callable[[], Any], is_strict: bool = True) -> None:
    world, project = accelerator.colo.ensure_mesh().world, accelerator.project_configuration
    background.wait()
    world.require_all("load_state")
    with world.failing_together("clearing an interrupted save"):
        if project.automatic_checkpoint_naming and world.index == 0:
            folders.recover(Path(accelerator.project_dir, "checkpoints"))
    models = _models(accelerator)
    optimizers = _optimizers(accelerator)
    hooks = list(accelerator._load_model_state_pre_hook.values())
    about: dict[str, Any] = {}

    def load_ours(_: Any, input_dir: str) -> None:
        folder = Path(input_dir)
        with world.failing_together(f"opening {folder}"):
            if world.index == 0:
                folders.finish_moving(folder, _STATE_FILES)
        edits.reject(folder)
        checksums.verify(folder, world)
        for number in range(len(accelerator._schedulers)):
            read_torch(folder / (f"scheduler_{number}.bin" if number else "scheduler.bin"))
        is_old = _is_from_first_release(folder)
        left = state_models.run_load_hooks(models, hooks, folder, world)
        state_models.load(state_models.leave_out_unsaved(left, folder) if is_old else left, folder, world, is_strict)
        about.update(_load_optimizers(optimizers[-1:] if is_old else optimizers, folder))
        about.setdefault("num_ranks", len(list(folder.glob("random_states_*.pkl"))))
        random_states = folder / f"random_states_{world.index}.pkl"
        if world.index < about["num_ranks"] and not zipfile.is_zipfile(random_states):  # accelerate would skip it
            raise CheckpointError(f"{random_states} is missing or truncated. {EARLIER}")
        accelerator.colo_signal.loaded_from = folder.resolve()

    with _hiding_sharded_state(accelerator), accelerator.register_load_state_pre_hook(load_ours):
        load_the_rest()
    # Accelerate keeps this count with each rank's random state, which new ranks lack.
    accelerator.step = about.get(
        "microbatches_into_step", world.broadcast_object(accelerator.step, "the count of microbatches")
    )
    repeats = about.get("scheduler_repeats", [about["num_ranks"]] * len(accelerator._schedulers))
    for scheduler, before in zip(accelerator._schedulers, repeats, strict=False):
        _keep_pace(scheduler, before)
    if project.automatic_checkpoint_naming and (numbered := _numbered(Path(accelerator.project_dir, "checkpoints"))):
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
