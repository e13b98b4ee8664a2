"""Optimizer state on disk: a safetensors file for each rank, and a JSON index. See docs/checkpoint-format.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
)
from colo_plugin.checkpoint.nested import from_json, to_json
from colo_plugin.checkpoint.writer import Writer
from colo_plugin.comm.group import Group

VERSION = 2
INDEX_NAME = "colo_optimizer.json"
MASTER = "master_weight"
_BNB_WRAPPER = "__bnb_optimizer_quant_state__"  # bitsandbytes' `state_dict` puts its tensors under this key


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
    owned: Mapping[str, dict[str, Any]],
    shapes: Mapping[str, Sequence[int]],
    about: dict[str, Any],
    world: Group,
    writer: Writer,
) -> None:
    """`held` and `owned` leave out what an earlier rank also holds. `owned` is the state of whole parameters."""
    file = f"colo_optimizer-{world.index:05d}.safetensors"
    tensors: dict[str, torch.Tensor] = {}
    with world.failing_together(f"writing optimizer state to {folder}"):
        pieces = {name: {"file": file} | _piece(name, state, tensors) for name, state in held.items()}
        states = {name: {"file": file, "state": _tree(name, state, tensors)} for name, state in owned.items()}
        if tensors:
            writer.write(folder / file, tensors)
    everyone = world.all_gather_object((pieces, states), "the optimizer's index")
    parameters: dict[str, dict[str, Any]] = {
        name: {"shape": list(shape), "pieces": []} for name, shape in shapes.items()
    }
    version = 1  # which earlier releases read too
    for pieces, states in everyone:
        for name, piece in pieces.items():
            parameters[name]["pieces"].append(piece)
        for name, state in states.items():
            parameters[name]["owned"] = state
        if states or any("nested" in piece for piece in pieces.values()):
            version = VERSION
    with world.failing_together(f"writing {folder / INDEX_NAME}"):
        if world.index == 0:
            index = {"version": version, "num_ranks": world.size, **about, "parameters": parameters}
            write_json(folder / INDEX_NAME, index)


def _tree(name: str, state: Mapping[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {key: to_json(value, f"{name}/{key}", tensors) for key, value in state.items()}


def _piece(name: str, state: HeldState, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    whole = {key: value for key, value in state.other.items() if isinstance(value, torch.Tensor)}
    tensors.update({f"{name}/{key}": value for key, value in (state.elementwise | whole).items()})
    rest = _tree(name, {key: value for key, value in state.other.items() if key not in whole}, tensors)
    nested = {key: value for key, value in rest.items() if isinstance(value, dict)}
    numbers = {key: value for key, value in rest.items() if key not in nested}
    keys = {"elementwise": list(state.elementwise), "whole": list(whole), "numbers": numbers}
    return state.extent._asdict() | keys | ({"nested": nested} if nested else {})


class SavedState:
    """Reads any extent of any parameter from the plugin's own format."""

    def __init__(self, folder: Path, shapes: Mapping[str, Sequence[int]]) -> None:
        self.path = folder / INDEX_NAME
        self.about = read_json(self.path)
        if (version := self.about.get("version")) not in range(1, VERSION + 1):
            fix = "Upgrade colo_plugin." if isinstance(version, int) and version > VERSION else EARLIER
            raise CheckpointError(
                f"{self.path} has format version {version!r}, and this release reads 1 to {VERSION}. {fix}"
            )
        try:
            self.parameters = self.about["parameters"]
            self._check_shapes(shapes)
            self.files: dict[str, dict[str, torch.Tensor]] = {}
            self._open_files()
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

    def _open_files(self) -> None:
        """Every rank checks all of the state, so that all of them refuse it for the same cause."""
        for name, entry in self.parameters.items():
            if not covers(entry["shape"], map(Extent.from_json, entry["pieces"])):
                raise ValueError(f"the pieces of {name} do not cover it")
            self._owned(name)
            for piece in entry["pieces"]:
                if set(piece["elementwise"]) != set(entry["pieces"][0]["elementwise"]):
                    raise ValueError(f"the pieces of {name} hold different kinds of state")
                self._held(name, piece)

    def _tensor(self, file: str, key: str, numel: int | None = None) -> torch.Tensor:
        path = self.path.with_name(file)
        if file not in self.files:
            self.files[file] = map_tensors(path)
        tensor = self.files[file].get(key)
        if tensor is None or numel not in (None, tensor.numel()):
            raise CheckpointError(f"{path} does not hold {key} as {self.path.name} lists it. {EARLIER}")
        return tensor

    def _from_tree(self, file: str, tree: dict[str, Any]) -> dict[str, Any]:
        return {key: from_json(entry, partial(self._tensor, file)) for key, entry in tree.items()}

    def _owned(self, name: str) -> dict[str, Any]:
        owned = self.parameters[name].get("owned")
        return self._from_tree(owned["file"], owned["state"]) if owned else {}

    def _held(self, name: str, piece: dict[str, Any]) -> HeldState:
        file, extent = piece["file"], Extent.from_json(piece)
        numel = extent.stop - extent.start
        elementwise = {key: self._tensor(file, f"{name}/{key}", numel) for key in piece["elementwise"]}
        whole = {key: self._tensor(file, f"{name}/{key}") for key in piece["whole"]}
        nested = self._from_tree(file, piece.get("nested", {}))
        return HeldState(extent, elementwise, dict(piece["numbers"]) | whole | nested)

    def pieces(self, name: str) -> list[HeldState]:
        """As the ranks saved them."""
        return [self._held(name, piece) for piece in self.parameters[name]["pieces"]]

    def read(self, name: str, extent: Extent) -> HeldState:
        """Without the master weights."""
        pieces = self.pieces(name)
        if not pieces:  # a parameter with no elements
            return HeldState(extent, {}, {})
        first = next((piece for piece in pieces if piece.extent == extent), pieces[0])
        elementwise = {key: self._elements(name, pieces, key, extent) for key in first.elementwise if key != MASTER}
        owned = HeldState.cut(self._owned(name), self.parameters[name]["shape"], extent)
        return HeldState(extent, elementwise | owned.elementwise, first.other | owned.other)

    def read_master(self, name: str, extent: Extent) -> torch.Tensor | None:
        pieces = self.pieces(name)
        return self._elements(name, pieces, MASTER, extent) if pieces and MASTER in pieces[0].elementwise else None

    def _elements(self, name: str, pieces: list[HeldState], key: str, extent: Extent) -> torch.Tensor:
        parts = {piece.extent: piece.elementwise[key] for piece in pieces}
        first = pieces[0].elementwise[key]
        if extent.start == extent.stop:
            return first.new_empty(0)
        if extent in parts:
            return parts[extent].view(-1)
        return extent.cut(assemble(self.parameters[name]["shape"], first.dtype, parts.items()))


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
        for state in self.states.values():
            state.update(state.pop(_BNB_WRAPPER, {}))
        for name, shape in shapes.items():
            for key in self.states[name].keys() & {"exp_avg", "momentum_buffer"}:
                if (found := tuple(getattr(self.states[name][key], "shape", shape))) != tuple(shape):
                    raise CheckpointError(
                        f"{path} is for another model, or other trainable parameters: {name} has shape {found} "
                        f"there and {tuple(shape)} here."
                    )

    def read(self, name: str, extent: Extent) -> HeldState:
        """The state of half-precision weights is widened, since their master weights are stepped."""
        state = {key: _widened(value) for key, value in self.states[name].items()}
        return HeldState.cut(state, self.shapes.get(name, ()), extent)


def _widened(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) in (torch.float16, torch.bfloat16) else value
