"""Reads and writes single files. A written file is complete or absent, and a damaged one is named."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from colo_plugin.checkpoint import direct_io
from colo_plugin.tensor.deferred import realize

EARLIER = "Resume from an earlier checkpoint."
_DTYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
    torch.complex64: "C64",
}  # fmt: skip


class CheckpointError(ValueError):
    """A checkpoint that cannot be resumed. It names the file and the cause."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")  # another job may write it too
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or os.fspath(path)  # a full disk does not say which file
        raise
    finally:
        partial.unlink(missing_ok=True)


def stamp_of(path: Path) -> tuple[int, int, int] | None:
    """It changes when the file is written, replaced or deleted."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def write_json(path: Path, content: Any, **options: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, **options).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is missing or damaged ({error}). {EARLIER}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is damaged: it holds no JSON object. {EARLIER}")
    return content


def read_torch(path: Path, mmap: bool = False) -> Any:
    """One of the Trainer's or accelerate's own files."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # a cut file fails in many ways
        raise CheckpointError(f"{path} is missing or damaged ({type(error).__name__}: {error}). {EARLIER}") from error


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], is_direct: bool = False) -> str:
    """Write a safetensors file, and return its hash. The library's own writer needs all tensors in memory at once."""
    alignment = direct_io.ALIGNMENT if is_direct else 8
    sizes = {name: tensor.numel() * tensor.itemsize for name, tensor in tensors.items()}
    # Whole pages first and then the widest keeps each tensor aligned.
    names = sorted(tensors, key=lambda name: (is_direct and sizes[name] % alignment > 0, -tensors[name].itemsize))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + sizes[name]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    digest = xxhash.xxh3_64()
    with replacing(path) as file:

        def write(data: torch.Tensor) -> None:
            digest.update(data.numpy().data)
            direct_io.append(file.fileno(), data, is_direct)

        write(torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8))
        for name in names:
            write(realize(tensors[name]).detach().cpu().contiguous().view(-1).view(torch.uint8))
    return digest.hexdigest()


def map_tensors(path: Path) -> dict[str, torch.Tensor]:
    """A file's tensors, memory-mapped."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name)[...] for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is missing or truncated ({error}). {EARLIER}") from error
