"""Refuses a job whose ranks would drop rows or follow different schedules."""

from __future__ import annotations

import hashlib
import itertools
import logging
import random
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from colo_plugin.comm.dims import BATCH, ParallelDims
from colo_plugin.comm.group import Group
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import refuse
from colo_plugin.hf.accelerator.peeking import stored_row, throwaway_copy

logger = logging.getLogger("colo_plugin")
_NUM_INDICES = 64
_MAX_ROWS_TO_COUNT = 100_000
_SHARD_BY_REPLICA = (
    "The ranks of one replica share each batch, so the rows of all but its first rank would be dropped. Give them the "
    "same data, shuffled with the same seed. To shard it yourself, count replicas: use accelerator.num_processes and "
    "process_index, or the Trainer's args.world_size and args.process_index, and not torch.distributed's."
)
_GIVE_ALL_ROWS = (
    "A prepared loader shares one data set out among the replicas, so rows would be dropped. Give every rank all the "
    "rows, shuffled and split with the same seed, or shard by replica in a loader that you do not prepare."
)
_SAME_SCHEDULE = "All ranks must take the same steps. Give them the same arguments, and data of equal length."


@dataclass(frozen=True)
class Facts:
    """What one rank knows about a loader. A value of `None` is unknown."""

    data: dict[str, Any]
    schedule: dict[str, Any]
    is_shared_out: bool  # by accelerate, which takes all the ranks' data to be the same
    num_shards: int  # into which the script has cut the data, as far as its sampler or stream tells


def problems_of(ranks: Sequence[Facts], dims: ParallelDims) -> list[str]:
    replicas = [[rank for rank in range(len(ranks)) if dims.index(rank, *BATCH) == index] for index in range(dims.dp)]
    everyone = list(range(len(ranks)))
    data = [rank.data for rank in ranks]
    problems = []
    if ranks[0].is_shared_out and (found := _difference(data, everyone)):
        problems.append(f"{found} {_SHARD_BY_REPLICA if dims.dp == 1 else _GIVE_ALL_ROWS}")
    elif found := next(filter(None, (_difference(data, members) for members in replicas)), ""):
        problems.append(f"{found} {_SHARD_BY_REPLICA}")
    elif dims.replica > 1 and ranks[0].num_shards == len(ranks):
        problems.append(f"The rows are cut into {len(ranks)} shards for {dims.dp} replicas. {_SHARD_BY_REPLICA}")
    if found := _difference([rank.schedule for rank in ranks], everyone):
        problems.append(f"{found} {_SAME_SCHEDULE}")
    return problems


def _difference(facts: Sequence[Mapping[str, Any]], members: Sequence[int]) -> str:
    first = members[0]
    for name, mine in facts[first].items():
        for rank in members:
            theirs = facts[rank].get(name)
            if mine is not None and theirs is not None and theirs != mine:
                values = "" if isinstance(mine, bytes) else f" ({mine} and {theirs})"
                return f"Ranks {first} and {rank} differ in {name}{values}."
    return ""


def check_loader(loader: Any, mesh: ParallelMesh, schedule: Mapping[str, Any], only_warns: bool = False) -> None:
    """`loader` may be prepared or not. Every rank calls it."""
    if mesh.world.size > 1:
        facts = mesh.world.all_gather_object(_facts_of(loader, schedule), "the check of a data loader")
        problems = problems_of(facts, mesh.dims)
        if not only_warns:
            refuse(problems)
        elif problems and mesh.world.index == 0:
            logger.warning(f"[colo] This loader's results may be wrong. {' '.join(problems)}")


def check_first_batch(stream: Any, is_same: bool, replica: Group) -> None:
    """A stream is not read ahead of time, which may consume it. Its batches may also differ by a random collator."""
    if replica.any(not is_same, "a stream's first batch"):
        row = _if_repeatable(lambda: next(iter(throwaway_copy(stream, {}))))
        rows = replica.all_gather_object({"the rows of their stream": row}, "a stream's first row")
        if found := _difference(dict(zip(replica.ranks, rows, strict=True)), replica.ranks):  # type: ignore[arg-type]
            refuse([f"{found} {_SHARD_BY_REPLICA}"])
        if row is None and replica.index == 0:
            logger.warning(
                f"[colo] A stream's first batch differs between ranks, by chance or by sharding. {_SHARD_BY_REPLICA}"
            )


def source_of(loader: Any) -> Any:
    """The loader that the script made."""
    return getattr(loader, "colo_source", loader)


def stream_of(loader: Any) -> Any:
    """What a loader reads, if it cannot be indexed."""
    dataset = getattr(source_of(loader), "dataset", None)
    return dataset if isinstance(dataset, IterableDataset) else None


def _facts_of(loader: Any, schedule: Mapping[str, Any]) -> Facts:
    source = source_of(loader)
    schedule = {"the length of their data loader": _length(loader), **schedule}
    if not isinstance(source, DataLoader):
        return Facts({}, schedule, False, 1)
    dataset = source.dataset
    num_rows = _length(dataset)
    data: dict[str, Any] = {"their number of rows": num_rows}
    if isinstance(dataset, IterableDataset):
        split = getattr(dataset, "_distributed", None)  # by datasets' split_dataset_by_node
        data["their shard of the stream"] = split.rank if split else "all"
        return Facts(data, schedule, source is not loader, split.world_size if split else 1)
    if num_rows:
        places = (0, num_rows // 2, num_rows - 1)
        data["their rows"] = _if_repeatable(lambda: [stored_row(dataset, index) for index in places])
    sampler: Any = source.sampler if source.batch_sampler is None else source.batch_sampler
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    data["the rows that their sampler takes"] = _digest_of_share(sampler, dataset, num_rows or 0)
    # The Trainer turns accelerate's sharding off again for a sampler that does its own.
    is_shared_out = source is not loader and getattr(loader.batch_sampler, "num_processes", None) != 1
    return Facts(data, schedule, is_shared_out, getattr(sampler, "num_replicas", 1))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _digest_of_share(sampler: Any, dataset: Any, num_rows: int) -> bytes | None:
    """`None` for a sampler that takes about all the rows, since then none is dropped in any order."""
    length = _length(sampler)
    if (num_rows > _MAX_ROWS_TO_COUNT) if length is None else (length >= num_rows):
        return None

    def first_indices() -> list[Any]:
        own = throwaway_copy(sampler, {id(dataset): range(num_rows)})
        if length is None:  # it may never end
            flat = (index for item in own for index in (item if isinstance(item, list | tuple) else [item]))
            indices = list(map(int, itertools.islice(flat, max(4 * num_rows, _NUM_INDICES))))
            num_taken = float(len(set(indices)))
        else:
            indices = list(itertools.islice(own, _NUM_INDICES))
            num_taken = length * sum(_length(batch) or 1 for batch in indices) / len(indices)
        return [] if num_taken > 0.75 * num_rows else indices[:_NUM_INDICES]

    return _if_repeatable(first_indices)


def _if_repeatable(read: Callable[[], Any]) -> bytes | None:
    """A digest of what `read` gives, unless it fails or gives something else each time."""
    digests = set()
    for _ in range(2):
        with _same_random_numbers():
            try:
                digests.add(digest_of(read()))
            except Exception:  # it cannot be read safely, or it is the script's own code, which the loop will run again
                return None
    return digests.pop() if len(digests) == 1 else None


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)


def digest_of(value: Any) -> bytes:
    return hashlib.sha256(repr(_plain(value)).encode()).digest()


def _plain(value: Any) -> Any:
    """Objects of other types count as equal, since their text may hold an address."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.reshape(-1)[:: max(int(np.prod(value.shape)) // 4096, 1)].tolist()
    if isinstance(value, dict | UserDict):
        return {key: _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | bytes | int | float) else None
