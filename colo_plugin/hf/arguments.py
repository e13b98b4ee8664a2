"""Makes `TrainingArguments.world_size` and `process_index` count replicas.

The layout is kept beside the arguments, so their class, their copies and `training_args.bin` stay stock.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from transformers import TrainingArguments

from colo_plugin.comm.dims import BATCH, ParallelDims
from colo_plugin.config import Settings, launch_section, read_settings
from colo_plugin.hf import generation_batch

_settings_by_id: dict[int, Settings] = {}  # dataclasses cannot be hashed
_trainers: weakref.WeakSet[Any] = weakref.WeakSet()
_counts_ranks = ContextVar("counts_ranks", default=False)


@contextmanager
def counting_ranks(is_on: bool = True) -> Iterator[None]:
    """For library code that means real processes, as in the name of a rank's file."""
    token = _counts_ranks.set(is_on)
    try:
        yield
    finally:
        _counts_ranks.reset(token)


def _settings_of(args: Any) -> Settings:
    """Until a Trainer takes them, arguments follow the launch file: scripts derive batch sizes and steps from them."""
    return _settings_by_id.get(id(args)) or read_settings(launch_section() or {})[0]


def _remember(args: Any, settings: Settings) -> None:
    if id(args) not in _settings_by_id:
        weakref.finalize(args, _settings_by_id.pop, id(args))
    _settings_by_id[id(args)] = settings


def hand_over(trainer: Any, given: Iterable[Any], settings: Settings | None) -> None:
    """The arguments among `given` count this Trainer's replicas from now on. `None` stands for a stock Trainer.

    An earlier Trainer of another layout keeps a twin, which shares every field with them.
    """
    settings = settings or Settings()
    _trainers.add(trainer)
    if settings.splits_model:
        count_replicas()
    for args in (value for value in given if isinstance(value, TrainingArguments)):
        before = _settings_of(args)
        earlier = [other for other in _trainers if other is not trainer and getattr(other, "args", None) is args]
        if earlier and (before.tp, before.pp, before.cp) != (settings.tp, settings.pp, settings.cp):
            twin = object.__new__(type(args))
            twin.__dict__ = args.__dict__
            _remember(twin, before)
            for other in earlier:
                other.args = twin
        _remember(args, settings)
        generation_batch.fit(args, settings.splits_model)


@functools.cache
def count_replicas() -> None:
    """Change the class's properties. Arguments that belong to no split model answer as before."""
    kind: Any = TrainingArguments
    num_ranks, rank, main_process_first = kind.world_size.fget, kind.process_index.fget, kind.main_process_first

    def dims_of(args: Any) -> ParallelDims:
        return ParallelDims.of(Settings() if _counts_ranks.get() else _settings_of(args), num_ranks(args))

    def by_rank(read: Callable[[Any], bool]) -> property:
        return property(counting_ranks()(read))

    @contextmanager
    @functools.wraps(main_process_first)
    def main_rank_first(args: Any, *rest: Any, **options: Any) -> Iterator[None]:
        with ExitStack() as stack:
            with counting_ranks():
                stack.enter_context(main_process_first(args, *rest, **options))
            yield

    kind.world_size = property(lambda args: dims_of(args).dp)
    kind.process_index = property(lambda args: dims_of(args).index(rank(args), *BATCH))
    kind.should_save = by_rank(kind.should_save.fget)
    kind.should_log = by_rank(kind.should_log.fget)
    kind.main_process_first = main_rank_first
