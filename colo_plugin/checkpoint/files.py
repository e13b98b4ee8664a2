"""Files and folders that are either complete or invisible."""

from __future__ import annotations

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse
from colo_plugin.tensor.deferred import realize

STAGING = ".colo-staging"
_REPLACED = "replaced-"
_DTYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
    torch.complex64: "C64",
}  # fmt: skip


class CheckpointError(ValueError):
    """A checkpoint that cannot be resumed. It names the file and the cause."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any, **options: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, **options).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is missing or damaged ({error}). Resume from an earlier checkpoint.") from error


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], get: Callable[[torch.Tensor], torch.Tensor] = realize
) -> None:
    """Write a safetensors file one tensor at a time; the library's own writer needs all of them in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # widest first keeps each one aligned
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.numel() * tensor.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(get(tensors[name]).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def map_tensors(path: Path) -> dict[str, torch.Tensor]:
    """A file's tensors, memory-mapped."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name)[...] for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{path} is missing or truncated ({error}). Resume from an earlier checkpoint."
        ) from error


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def recover(parent: Path) -> None:
    """Clear away an interrupted save. One that was killed between its two renames gets its old folder back."""
    for old in (parent / STAGING).glob(f"{_REPLACED}*"):
        if not (target := parent / old.name.removeprefix(_REPLACED)).exists():
            old.rename(target)
    shutil.rmtree(parent / STAGING, ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder without ever showing half of it."""
    staging = folder.parent / STAGING
    staging.mkdir(exist_ok=True)
    folder.rename(staging / f"discarded-{folder.name}")
    shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def staged(folder: Path, world: Group) -> Iterator[Path]:
    """All ranks write into the given folder, which becomes `folder` once all of them have succeeded."""
    draft = folder.parent / STAGING / folder.name
    with world.failing_together(f"starting {folder}"):
        if world.index == 0:
            recover(folder.parent)
            draft.mkdir(parents=True)
    yield draft
    world.largest([0], f"every rank having written {folder}")
    with world.failing_together(f"finishing {folder}"):
        if world.index == 0:
            for path in (*draft.rglob("*"), draft):
                _flush_to_disk(path)
            if folder.exists():
                folder.rename(draft.with_name(_REPLACED + folder.name))
            draft.rename(folder)
            _flush_to_disk(folder.parent)
            recover(folder.parent)


def require_shared(folder: Path, world: Group, patience: float = 10.0) -> None:
    """Each rank writes its own optimizer shard, so all of them must see one folder."""
    token = folder / world.share(f".colo-shared-{uuid.uuid4().hex}", "the output folder's check")
    with world.failing_together(f"writing to {folder}"):
        if world.index == 0:
            folder.mkdir(parents=True, exist_ok=True)
            token.touch()
    deadline = time.monotonic() + patience  # network file systems show a new file late
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(world.collect(token.exists(), "the output folder's check")) if not sees]
    if world.index == 0:
        token.unlink()
    if blind:
        refuse([f"Ranks {blind} do not share {folder} with rank 0. Use a shared folder, or save_strategy='no'."])
