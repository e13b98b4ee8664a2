"""What the optimizer is given in a parameter's place."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from colo_plugin.params.parameter import ManagedParam


class OptimizerState(defaultdict[torch.Tensor, dict[str, Any]]):
    """One optimizer's state, by the tensors that it steps."""

    counters_follow = False  # fused optimizers keep their step counts beside the parameters
    is_exposed = False  # the script may hold views of it

    def __init__(self) -> None:
        super().__init__(dict)
        self.stepped_whole: set[ManagedParam] = set()  # their state is with an owner, and not by slice


@dataclass(frozen=True, eq=False)
class ParamSlice:
    """Elements `start` to `stop` of a parameter's flattened local block, which this rank updates."""

    param: ManagedParam
    start: int
    stop: int
    within: slice  # of this rank's shard of the chunk
    stepped: torch.Tensor = field(default_factory=lambda: torch.empty(0))  # a view of the weights, or of their master

    def view(self, shard: torch.Tensor) -> torch.Tensor:
        """A whole block keeps its shape, for optimizers that need matrices."""
        flat = shard[self.within]
        return flat.view(self.param.local_shape) if len(flat) == self.param.local_shape.numel() else flat
