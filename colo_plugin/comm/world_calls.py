"""A script's own collectives over all ranks, inside a loss. They count a replica once for each of its ranks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from colo_plugin.comm.connections import BACKGROUND
from colo_plugin.comm.dims import BATCH, ParallelDims
from colo_plugin.comm.group import Group
from colo_plugin.config import refuse

logger = logging.getLogger("colo_plugin")
# Every collective of torch.distributed ends in one of these methods. Some names depend on torch's version.
_METHODS = (
    "allreduce", "allgather", "_allgather_base", "all_gather_single", "broadcast", "barrier", "reduce", "gather",
    "scatter", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "alltoall", "alltoall_base",
    "all_to_all_single",
)  # fmt: skip
_USE_THE_REPLICAS = "Use accelerator.gather or accelerator.reduce, the collectives that count each replica once."
_REDUCTIONS: dict[Any, Callable[[torch.Tensor, int], torch.Tensor]] = {
    dist.ReduceOp.SUM: torch.sum,
    dist.ReduceOp.AVG: torch.mean,
    dist.ReduceOp.PRODUCT: torch.prod,
    dist.ReduceOp.MAX: torch.amax,
    dist.ReduceOp.MIN: torch.amin,
}


class _Done:
    """The `Work` of a collective that has already ended."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class WorldCalls:
    """Warns of them once.

    A pipeline's stages reach a loss at different times, or never. There each rank stands for its whole replica, which
    gives the result that tensor parallelism gives.
    """

    _latest: ClassVar[WorldCalls | None] = None  # the one that has replaced torch's methods

    def __init__(self, dims: ParallelDims, world: Group, replicas: Group) -> None:
        self.dims = dims
        self.world = world
        self.replicas = replicas
        self.has_warned = False
        self._stock: dict[str, Any] = {}
        self._stages_are_apart = False

    def start(self) -> None:
        """A loss is computed from here to `stop`."""
        if self._stock or self.dims.replica == 1 or (self.has_warned and not self._stages_are_apart):
            return
        WorldCalls.stop_any()
        WorldCalls._latest = self
        self._stock = {name: method for name, method in vars(dist.ProcessGroup).items() if name in _METHODS}
        for name in self._stock:
            setattr(dist.ProcessGroup, name, self._watched(name, getattr(dist.ProcessGroup, name)))

    @staticmethod
    def stop_any() -> None:
        """A forward pass may have had no backward pass."""
        if WorldCalls._latest:
            WorldCalls._latest.stop()

    def stop(self) -> None:
        for name, method in self._stock.items():
            setattr(dist.ProcessGroup, name, method)
        self._stock = {}
        if WorldCalls._latest is self:
            WorldCalls._latest = None

    @contextmanager
    def watching(self, stages_are_apart: bool) -> Iterator[None]:
        self._stages_are_apart = stages_are_apart
        self.start()
        try:
            yield
        finally:
            self._stages_are_apart = False
            self.stop()

    def _watched(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            detector = self.world.channel.detector
            is_the_plugins = detector is not None and detector.operation
            if is_the_plugins or group.group_desc == BACKGROUND or group.size() < self.world.size:
                return method(group, *args, **kwargs)
            if name != "barrier":
                self._warn()
            if not self._stages_are_apart:
                return method(group, *args, **kwargs)
            with torch.no_grad():
                self._among_replicas(name, *args)
            return _Done()

        return call

    def _warn(self) -> None:
        # Under a pipeline, only the last stage runs the whole loss.
        speaker = self.world.size - 1 if self._stages_are_apart else 0
        if not self.has_warned and self.world.index == speaker:
            logger.warning(
                f"[colo] The loss calls a torch.distributed collective over all {self.world.size} ranks, but the "
                f"{self.dims.replica} ranks of a replica share one batch, so it counts {self.dims.replica} times. "
                f"{_USE_THE_REPLICAS}"
            )
        self.has_warned = True

    def _of_all_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.new_empty(self.replicas.size, *tensor.shape)
        rows[self.replicas.index] = tensor
        self.replicas.require_all("a collective in the loss")
        (self.replicas if tensor.is_cuda else self.replicas.on_host()).all_gather(rows.view(-1)).wait()
        return torch.stack([rows[self.dims.index(rank, *BATCH)] for rank in self.world.ranks])

    def _among_replicas(self, name: str, *args: Any) -> None:
        if name == "barrier":
            self.replicas.require_all("a barrier in the loss")
        elif name == "allgather":
            for output, row in zip(args[0][0], self._of_all_ranks(args[1][0]), strict=True):
                output.copy_(row)
        elif name in ("_allgather_base", "all_gather_single"):
            args[0].copy_(self._of_all_ranks(args[1]).view(args[0].shape))
        elif name == "broadcast":
            args[0][0].copy_(self._of_all_ranks(args[0][0])[args[1].rootRank])
        elif name == "allreduce" and (reduce := _REDUCTIONS.get(args[1].reduceOp.op)):
            args[0][0].copy_(reduce(self._of_all_ranks(args[0][0]), 0))
        else:
            refuse(
                [
                    f"The loss calls the collective `{name}` over all ranks, but only a pipeline's last stage computes "
                    f"the loss. {_USE_THE_REPLICAS}"
                ]
            )
