"""The models of `save_state` and `load_state`: the script's hooks get them first, and the plugin keeps the rest."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from colo_plugin.checkpoint.files import CheckpointError, map_tensors, read_torch
from colo_plugin.checkpoint.writer import Writer
from colo_plugin.comm.connections import ranks_per_machine
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.config import format_bytes
from colo_plugin.engine.gathering import gathered
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models import saving
from colo_plugin.hf.models.weight_files import write_weights

logger = logging.getLogger("colo_plugin")
Hook = Callable[..., Any]
State = dict[str, torch.Tensor]


def _folder_of(folder: Path, number: int) -> Path:
    return folder / f"model_{number}" if number else folder


def _stock_file_of(folder: Path, number: int) -> Path | None:
    """Accelerate's own, under the modules' names. The first model's safetensors file is read like any checkpoint's."""
    if number and _folder_of(folder, number).exists():
        return None
    names = [f"model_{number}.safetensors", f"pytorch_model_{number}.bin"] if number else ["pytorch_model.bin"]
    if not number and any(folder.glob("*model*.safetensors")):
        return None
    return next((folder / name for name in names if (folder / name).exists()), None)


def _whole(models: Sequence[ShardedModel], world: Group) -> AbstractContextManager[None]:
    """A hook may read or set any weight, on any rank. Models that are too large for that stay sharded."""
    sharded = [param for model in models for param in model.params if param.is_sharded]
    needed = sum(param.spec.shape.numel() * param.spec.dtypes.stored.itemsize for param in sharded)
    is_too_large = 2 * needed * (ranks_per_machine()) > psutil.virtual_memory().available
    if world.any(is_too_large, "whether hooks get whole weights"):
        if world_rank() == 0:
            logger.warning(
                f"[colo] The state hooks get sharded models, since {format_bytes(needed)} for each rank is too much "
                "host memory. In them, call save_pretrained or colo_plugin.gathered(part) on every rank."
            )
        return nullcontext()
    return gathered(param.public for model in models for param in model.params)


def _identities(state: State) -> list[tuple[str, int]]:
    return [(key, id(value)) for key, value in state.items()]


def run_save_hooks(models: list[ShardedModel], hooks: list[Hook], draft: Path, world: Group) -> list[int | None]:
    """For each entry that the main process's hooks left in `weights`: its model's index, or `None` if they changed it.

    A changed entry is written here, as it is.
    """
    if not hooks:
        return list(range(len(models)))
    left: list[int | None] = []
    with _whole(models, world), world.failing_together("running the save_state hooks"):
        given = [model.root.state_dict() for model in models]
        roots = [model.root for model in models]
        weights = [state.copy() for state in given]
        for hook in hooks:
            hook(roots, weights, os.fspath(draft))
        for number, state in enumerate(weights):
            same = (index for index, original in enumerate(given) if _identities(original) == _identities(state))
            left.append(next(same, None))
            if left[-1] is None and world_rank() == 0:
                _folder_of(draft, number).mkdir(exist_ok=True)
                write_weights(state, _folder_of(draft, number), max_file_bytes=2**63)
    return world.broadcast_object(left, "the weights that the hooks left")


def save(models: list[ShardedModel], left: list[int | None], draft: Path, world: Group, writer: Writer) -> None:
    for number, index in enumerate(left):
        if index is not None:
            with world.failing_together(f"writing {draft.name}"):
                saving.save_weights(models[index], _folder_of(draft, number), writer=writer)


def run_load_hooks(models: list[ShardedModel], hooks: list[Hook], folder: Path, world: Group) -> list[ShardedModel]:
    """The models that the main process's hooks left to be loaded."""
    if not hooks:
        return models
    given = [model.root for model in models]
    roots = list(given)
    with _whole(models, world), world.failing_together("running the load_state hooks"):
        for hook in hooks:
            hook(roots, os.fspath(folder))
    left = world.broadcast_object(list(map(given.index, roots)), "the models that the hooks left")
    return [models[index] for index in left]


def leave_out_unsaved(models: list[ShardedModel], folder: Path) -> list[ShardedModel]:
    """The trained ones, if the folder holds fewer than all."""
    last = len(models) - 1
    if last > 0 and not _folder_of(folder, last).exists() and not _stock_file_of(folder, last):
        return [model for model in models if any(param.spec.is_trainable for param in model.params)]
    return models


def load(models: list[ShardedModel], folder: Path, world: Group, is_strict: bool) -> None:
    for number, model in enumerate(models):
        if path := _stock_file_of(folder, number):
            _load_by_name(model, path, world, is_strict)
            continue
        try:
            saving.load_model(model, _folder_of(folder, number))
        except CheckpointError:
            if is_strict:
                raise
            _load_by_name(model, _folder_of(folder, number) / "model.safetensors", world, is_strict)


def _load_by_name(model: ShardedModel, path: Path, world: Group, is_strict: bool) -> None:
    with world.failing_together(f"opening {path}"):
        found = read_torch(path, mmap=True) if path.suffix == ".bin" else map_tensors(path)
        state = model.whole_state(lambda spec: torch.empty(spec.shape, device="meta"))
        for name in found.keys() & state.keys():
            if found[name].shape != state[name].shape:
                shapes = f"{tuple(found[name].shape)}, and should be {tuple(state[name].shape)}"
                raise CheckpointError(f"{path} is for another model: {name} has shape {shapes}.")
        by_identity = {id(tensor): found[name] for name, tensor in state.items() if name in found}  # tied names too
        values = {name: by_identity[id(tensor)] for name, tensor in state.items() if id(tensor) in by_identity}
        if is_strict and (differing := sorted((state.keys() - values.keys()) | (found.keys() - state.keys()))):
            raise CheckpointError(f"{path} is for another model: only one of the two has {differing[0]}.")
    model.load(values)
