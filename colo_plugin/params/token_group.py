"""The ranks that split each row's tokens."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.params.rng import RngFork

logger = logging.getLogger("colo_plugin")


class TokenGroup:
    """Shared by a job's models. Call `barrier` before each collective, to order it with ZeRO's collectives."""

    def __init__(self, ranks: Group, barrier: Callable[[str], None], device: torch.device) -> None:
        self.ranks = ranks
        self.barrier = barrier
        self.device = device
        self.layer: str | None = None  # the class of the one that runs
        self.gathered: dict[str, None] = {}  # the operations inside layers that needed whole rows
        self.keeps_heads_apart: dict[Hashable, bool] = {}  # for each attention function that was probed

    def note_gather(self, operation: str) -> None:
        if self.layer is None or operation in self.gathered:
            return
        if not self.gathered and not world_rank():
            logger.warning(
                f"[colo] {self.layer} needs whole rows for `{operation}`, so under cp_degree every rank gathers them "
                "there. That is exact, but saves neither time nor memory in that part of the layer."
            )
        self.gathered[operation] = None

    @contextmanager
    def forked_rng(self) -> Iterator[None]:
        """Elsewhere the ranks draw the same random numbers, since they repeat each other's work."""
        rng = RngFork(self.device)
        rng.branch(self.ranks.index)
        try:
            yield
        finally:
            rng.end()
