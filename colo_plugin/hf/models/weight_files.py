"""A model's safetensors files and their index, written by one rank or by all of them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from colo_plugin.checkpoint.files import write_json
from colo_plugin.checkpoint.resharding import Resharder, parameters_in
from colo_plugin.checkpoint.sharing import choose_writers, split_into_files
from colo_plugin.checkpoint.writer import SnapshotWriter, Writer
from colo_plugin.comm.group import Group
from colo_plugin.hf.models.four_bit_state import refuse_parts
from colo_plugin.hf.models.whole_weights import State

_WEIGHT_FILES = r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"


class _File(NamedTuple):
    name: str
    keys: list[str]
    parameters: set[str]  # those that its tensors are made from
    rank: int


def _sizes(tensors: State) -> dict[str, int]:
    return {key: tensor.numel() * tensor.itemsize for key, tensor in tensors.items()}


def _named(files: Sequence[list[str]]) -> dict[str, list[str]]:
    if len(files) == 1:
        return {SAFE_WEIGHTS_NAME: files[0]}
    return {f"model-{number:05d}-of-{len(files):05d}.safetensors": keys for number, keys in enumerate(files, 1)}


def _write_index(folder: Path, files: Mapping[str, list[str]], total: int) -> None:
    """Also deletes the weights of an earlier save or of a save hook, which would hide `files`."""
    names = set(files)
    if len(files) > 1:
        weight_map = {key: name for name, keys in files.items() for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index, indent=2)
        names.add(SAFE_WEIGHTS_INDEX_NAME)
    for old in list(folder.iterdir()):
        if re.fullmatch(_WEIGHT_FILES, old.name) and old.name not in names:
            old.unlink()


def write_weights(tensors: State, folder: Path, max_file_bytes: int, writer: Writer | None = None) -> None:
    """This rank writes all the files."""
    refuse_parts(tensors)
    writer = writer or Writer()
    sizes = _sizes(tensors)
    files = _named(split_into_files(sizes, max_file_bytes))
    for name, keys in files.items():
        writer.write(folder / name, {key: tensors[key] for key in keys})
    _write_index(folder, files, sum(sizes.values()))


def _plan(tensors: State, max_file_bytes: int, resharder: Resharder, num_ranks: int) -> list[_File]:
    sizes = _sizes(tensors)
    parameters = {key: parameters_in(tensor) for key, tensor in tensors.items()}
    files = split_into_files({key: sizes[key] for key in tensors if parameters[key]}, max_file_bytes, num_ranks)
    needs = [{name for key in keys for name in parameters[key]} for keys in files]
    file_sizes = [sum(sizes[key] for key in keys) for keys in files]
    ranks = choose_writers(file_sizes, list(map(resharder.bytes_by_rank, needs)), num_ranks)
    # Buffers may differ between replicas, and a checkpoint holds the first rank's.
    if 0 not in ranks:
        ranks[0] = 0
    files[ranks.index(0)] += [key for key in tensors if not parameters[key]]
    return list(map(_File, _named(files), files, needs, ranks))


def snapshot_weights(
    tensors: State, folder: Path, max_file_bytes: int, writer: SnapshotWriter, resharder: Resharder, world: Group
) -> None:
    """Every rank takes an equal share of the files into its snapshot. Each has the same `tensors`, from `resharder`."""
    files: list[_File] = []
    with world.failing_together(f"writing {folder}"):
        refuse_parts(tensors)
        if world.index == 0:
            files = _plan(tensors, max_file_bytes, resharder, world.size)
            _write_index(folder, {file.name: file.keys for file in files}, sum(_sizes(tensors).values()))
    files = world.broadcast_object(files, "the model's files")
    wanted: list[set[str]] = [set() for _ in range(world.size)]
    for file in files:
        wanted[file.rank] |= file.parameters
    resharder.fetch(wanted, writer.snapshot.empty)
    with world.failing_together("taking a snapshot of the weights"):
        for file in (file for file in files if file.rank == world.index):
            content = {key: tensors[key] for key in file.keys}
            buffers = {
                key: writer.snapshot.copy(tensor) for key, tensor in content.items() if not parameters_in(tensor)
            }
            writer.queue(folder / file.name, content | buffers)
