"""Keeps a checkpointed layer's routings for its recomputation.

That saves a wait for the device, and a near tie that falls the other way cannot change how many rows travel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from colo_plugin.expert_parallel.routing import Routing
from colo_plugin.params.patches import Patches
from colo_plugin.params.recomputation import wrap_checkpoints
from colo_plugin.params.slots import Forward


@dataclass
class _Record:
    """Of one call of one layer. The checkpoint holds it, so microbatches in flight each have their own."""

    routings: list[Routing] = field(default_factory=list)
    has_run: bool = False


class Routings:
    """Knows the checkpointed call that is running, if any."""

    def __init__(self) -> None:
        self._recording: list[Routing] | None = None
        self._replaying: Iterator[Routing] = iter(())

    def recall(self) -> Routing | None:
        return next(self._replaying, None)

    def keep(self, routing: Routing) -> None:
        if self._recording is not None:
            self._recording.append(routing)

    def around(self, layers: Sequence[nn.Module], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the module that calls `layers`."""
        with Patches() as patches:
            wrap_checkpoints(layers, patches, self._checkpoint)
            return forward(*args, **kwargs)

    def _checkpoint(self, checkpoint: Callable[..., Any], function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(self._run, _Record(), function), *args, **kwargs)

    def _run(self, record: _Record, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        before = self._recording, self._replaying
        self._recording = None if record.has_run else record.routings
        self._replaying = iter(record.routings if record.has_run else ())
        record.has_run = True
        try:
            return function(*args, **kwargs)
        finally:
            self._recording, self._replaying = before
