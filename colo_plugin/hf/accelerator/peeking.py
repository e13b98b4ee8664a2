"""Looks at a script's data without changing it: a read may open a file, fill a cache or draw a random number."""

from __future__ import annotations

import bisect
import copy
import io
import pickle
import random
from types import FunctionType
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_MAX_OBJECTS = 1_000_000
_MAX_BYTES = 64 * 2**20


def stored_row(dataset: Any, index: int) -> Any:
    """Raises `TypeError` if only the script's own code could read it."""
    kind = type(dataset)
    if kind in (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset):
        return dataset[index]
    if kind is Subset:
        return stored_row(dataset.dataset, int(dataset.indices[index]))
    if kind is ConcatDataset:
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return stored_row(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    if kind is datasets.Dataset:
        raw = copy.copy(dataset)
        raw.set_format("arrow")  # in the place of any transform
        return raw[index].to_pylist()
    raise TypeError(f"Reading a {kind.__name__} may change it.")


def throwaway_copy(value: Any, stand_ins: dict[int, Any]) -> Any:
    """Its generators are seeded alike on all ranks. Raises if it would be large, or share a resource with `value`.

    `stand_ins` replace objects, by their `id`.
    """
    packer = _Packer(file := io.BytesIO(), stand_ins)
    packer.dump(value)
    file.seek(0)
    return _Unpacker(file, packer.kept).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stand_ins: dict[int, Any]) -> None:
        super().__init__(file)
        self.stand_ins = stand_ins
        self.kept: list[Any] = []
        self.num_objects = self.num_bytes = 0

    def persistent_id(self, value: Any) -> int | None:
        if (kept := self.stand_ins.get(id(value), _seeded_like(value))) is not None or isinstance(value, type):
            self.kept.append(value if kept is None else kept)
            return len(self.kept) - 1
        self.num_objects += 1
        if isinstance(value, torch.Tensor):
            self.num_bytes += value.untyped_storage().nbytes()
        elif isinstance(value, np.ndarray):
            self.num_bytes += value.nbytes
        elif isinstance(value, str | bytes):
            self.num_bytes += len(value)
        elif hasattr(type(value), "__del__") or (isinstance(value, FunctionType) and value.__closure__):
            raise TypeError("A copy would share a resource.")
        if self.num_objects > _MAX_OBJECTS or self.num_bytes > _MAX_BYTES:
            raise ValueError("A copy would be large.")
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(file)
        self.kept = kept

    def persistent_load(self, place: int) -> Any:
        return self.kept[place]


def _seeded_like(value: Any) -> Any:
    """`None` unless it is a random generator."""
    kind = type(value)
    if kind is torch.Generator:
        return torch.Generator(value.device).manual_seed(0)
    if kind is np.random.Generator:
        return np.random.default_rng(0)
    return kind(0) if kind in (random.Random, np.random.RandomState) else None
