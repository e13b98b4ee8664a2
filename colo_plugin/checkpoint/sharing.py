"""Which rank writes, sends or verifies what. Pure functions, which give every rank the same answer."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from colo_plugin.checkpoint.extent import Extent

Holders = Mapping[str, Mapping[Extent, Sequence[int]]]  # for each parameter, the ranks that store each of its pieces


class Transfer(NamedTuple):
    name: str
    extent: Extent
    source: int
    target: int


def split_into_files(sizes: Mapping[str, int], max_bytes: int, num_writers: int = 1) -> list[list[str]]:
    """Keep the tensors' order. A file ends where it would pass `max_bytes`, or where a writer's equal share ends."""
    total = max(sum(sizes.values()), 1)
    files: list[list[str]] = [[]]
    start = size = last_share = 0
    for name, nbytes in sizes.items():
        share = min((start + nbytes // 2) * num_writers // total, num_writers - 1)
        if files[-1] and (size + nbytes > max_bytes or share != last_share):
            files.append([])
            size = 0
        files[-1].append(name)
        size += nbytes
        start += nbytes
        last_share = share
    return files


def choose_writers(sizes: Sequence[int], local: Sequence[Mapping[int, int]], num_ranks: int) -> list[int]:
    """A rank for each file, largest first: one with the least to write, and of those the one that stores most of it."""
    loads = [0] * num_ranks
    writers = [0] * len(sizes)
    for file in sorted(range(len(sizes)), key=lambda file: -sizes[file]):
        _, _, rank = min((load, -local[file].get(rank, 0), rank) for rank, load in enumerate(loads))
        writers[file] = rank
        loads[rank] += sizes[file]
    return writers


def transfers(holders: Holders, wanted: Sequence[Collection[str]]) -> Iterator[Transfer]:
    """What gives each rank the parameters that it wants. It takes a piece from itself, or from the nearest replica."""
    for target, names in enumerate(wanted):
        for name in sorted(names):
            for extent, ranks in holders[name].items():
                _, source = min((abs(rank - target), rank) for rank in ranks)
                yield Transfer(name, extent, source, target)


def deal(sizes: Mapping[str, int], num_ranks: int) -> list[list[str]]:
    """Each rank's files, with about as many bytes for each."""
    names = sorted(sizes, key=lambda name: (-sizes[name], name))
    ranks = choose_writers([sizes[name] for name in names], [{} for _ in names], num_ranks)
    shares: list[list[str]] = [[] for _ in range(num_ranks)]
    for name, rank in zip(names, ranks, strict=True):
        shares[rank].append(name)
    return shares
