"""Optimizer state on disk: a safetensors file for each rank, and a JSON index. See docs/checkpoint-format.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from colo_plugin.checkpoint.extent import Extent, assemble, covers
from colo_plugin.checkpoint.files import (
    EARLIER,
    CheckpointError,
    map_tensors,
    read_json,
    read_torch,
    write_json,
    write_tensors,
)
from colo_plugin.comm.group import Group

VERSION = 1
INDEX_NAME = "colo_optimizer.json"
MASTER = "master_weight"


@dataclass
class HeldState:
    """One rank's optimizer state for one parameter."""

    extent: Extent
    elementwise: dict[str, torch.Tensor]  # one value for each element of the extent
    other: dict[str, Any]  # step counts and the like

    @classmethod
    def sort(cls, state: Mapping[str, Any], shape: Sequence[int], extent: Extent) -> HeldState:
        """From an optimizer's state for a tensor of `shape`."""
        keys = [key for key, value in state.items() if key != "step" and getattr(value, "shape", None) == tuple(shape)]
        return cls(extent, {key: state[key] for key in keys}, {k: v for k, v in state.items() if k not in keys})

    @classmethod
    def cut(cls, state: Mapping[str, Any], shape: Sequence[int], extent: Extent) -> HeldState:
        """From an optimizer's state for the whole parameter."""
        whole = cls.sort(state, shape, extent)
        return cls(extent, {key: extent.cut(value) for key, value in whole.elementwise.items()}, whole.other)


def save_optimizer_state(
    folder: Path,
    held: Mapping[str, HeldState],
    shapes: Mapping[str, Sequence[int]],
    about: dict[str, Any],
    world: Group,
) -> None:
    """`held` leaves out what an earlier rank also holds."""
    file, tensors, entries = f"colo_optimizer-{world.index:05d}.safetensors", {}, {}
    for name, state in held.items():
        whole = {key: value for key, value in state.other.items() if isinstance(value, torch.Tensor)}
        tensors.update({f"{name}/{key}": value for key, value in (state.elementwise | whole).items()})
        numbers = {key: value for key, value in state.other.items() if key not in whole}
        keys = {"elementwise": list(state.elementwise), "whole": list(whole), "numbers": numbers}
        entries[name] = {"file": file, **state.extent._asdict(), **keys}
    with world.failing_together(f"writing optimizer state to {folder}"):
        if tensors:
            write_tensors(folder / file, tensors)
    everyone = world.all_gather_object(entries, "the optimizer's index")
    parameters = {
        name: {"shape": list(shape), "pieces": [theirs[name] for theirs in everyone if name in theirs]}
        for name, shape in shapes.items()
    }
    with world.failing_together(f"writing {folder / INDEX_NAME}"):
        if world.index == 0:
            index = {"version": VERSION, "num_ranks": world.size, **about, "parameters": parameters}
            write_json(folder / INDEX_NAME, index)


class SavedState:
    """Reads any extent of any parameter from the plugin's own format."""

    def __init__(self, folder: Path, shapes: Mapping[str, Sequence[int]]) -> None:
        self.path = folder / INDEX_NAME
        self.about = read_json(self.path)
        if (version := self.about.get("version")) != VERSION:
            fix = "Upgrade colo_plugin." if isinstance(version, int) and version > VERSION else EARLIER
            raise CheckpointError(
                f"{self.path} has format version {version!r}, and this release reads {VERSION}. {fix}"
            )
        try:
            self.parameters = self.about["parameters"]
            self._check_shapes(shapes)
            self.files = self._open_files()
            self.about["param_groups"] = [dict(group) for group in self.about["param_groups"]]
        except CheckpointError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{self.path} is damaged ({type(error).__name__}: {error}). {EARLIER}") from error

    def _check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        saved = {name: tuple(entry["shape"]) for name, entry in self.parameters.items()}
        for name in sorted(saved.keys() | shapes.keys()):
            if saved.get(name) != (tuple(shapes[name]) if name in shapes else None):
                raise CheckpointError(
                    f"{self.path} is for another model, or other trainable parameters: {name} has shape "
                    f"{saved.get(name)} there and {shapes.get(name)} here."
                )

    def _open_files(self) -> dict[str, dict[str, torch.Tensor]]:
        """Every rank checks all of the state, so that all of them refuse it for the same cause."""
        files: dict[str, dict[str, torch.Tensor]] = {}
        for name, entry in self.parameters.items():
            if not covers(entry["shape"], map(Extent.from_json, entry["pieces"])):
                raise ValueError(f"the pieces of {name} do not cover it")
            for piece in entry["pieces"]:
                if set(piece["elementwise"]) != set(entry["pieces"][0]["elementwise"]):
                    raise ValueError(f"the pieces of {name} hold different kinds of state")
                path, piece["numbers"] = self.path.with_name(piece["file"]), dict(piece["numbers"])
                for key in (*piece["elementwise"], *piece["whole"]):
                    if piece["file"] not in files:
                        files[piece["file"]] = map_tensors(path)
                    tensor = files[piece["file"]].get(f"{name}/{key}")
                    if tensor is None or (
                        key not in piece["whole"] and tensor.numel() != piece["stop"] - piece["start"]
                    ):
                        raise CheckpointError(
                            f"{path} does not hold {name}/{key} as {self.path.name} lists it. {EARLIER}"
                        )
        return files

    def read(self, name: str, extent: Extent) -> HeldState:
        pieces = {Extent.from_json(piece): piece for piece in self.parameters[name]["pieces"]}
        if not pieces:  # a parameter with no elements
            return HeldState(extent, {}, {})
        first = pieces.get(extent) or next(iter(pieces.values()))

        def stored(piece: dict[str, Any], key: str) -> torch.Tensor:
            return self.files[piece["file"]][f"{name}/{key}"]

        def elements(key: str) -> torch.Tensor:
            if extent.start == extent.stop:
                return stored(first, key).new_empty(0)
            if extent in pieces:
                return stored(first, key).view(-1)
            parts = ((theirs, stored(piece, key)) for theirs, piece in pieces.items())
            return extent.cut(assemble(self.parameters[name]["shape"], stored(first, key).dtype, parts))

        other = first["numbers"] | {key: stored(first, key) for key in first["whole"]}
        return HeldState(extent, {key: elements(key) for key in first["elementwise"]}, other)


class StockState:
    """The same, from the one file that torch's own `state_dict` gives."""

    def __init__(self, path: Path, groups: Sequence[Sequence[str]], shapes: Mapping[str, Sequence[int]]) -> None:
        self.path = path
        self.shapes = shapes
        saved = read_torch(path, mmap=True)
        if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
            raise CheckpointError(f"{path} is not a torch optimizer's state_dict.")
        self.about = {"param_groups": saved["param_groups"]}
        if [len(group["params"]) for group in saved["param_groups"]] != list(map(len, groups)):
            raise CheckpointError(f"{path} is for another model, or other trainable parameters: their counts differ.")
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        names = [name for group in groups for name in group]
        self.states = {name: saved["state"].get(number, {}) for name, number in zip(names, numbers, strict=True)}
        for name, shape in shapes.items():
            for key in self.states[name].keys() & {"exp_avg", "momentum_buffer"}:
                if (found := tuple(getattr(self.states[name][key], "shape", shape))) != tuple(shape):
                    raise CheckpointError(
                        f"{path} is for another model, or other trainable parameters: {name} has shape {found} "
                        f"there and {tuple(shape)} here."
                    )

    def read(self, name: str, extent: Extent) -> HeldState:
        return HeldState.cut(self.states[name], self.shapes.get(name, ()), extent)
