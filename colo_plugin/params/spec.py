"""What the plan decides about one parameter. It is the same on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from colo_plugin.comm.dims import Axes
from colo_plugin.tensor.layout import Shard, span_length


@dataclass(frozen=True)
class DTypes:
    """The dtypes that one parameter has on its way through a step."""

    stored: torch.dtype
    gathered: torch.dtype  # autocast's, for paged float32 weights that only products and lookups read
    reduced: torch.dtype  # of the gradient, and of what the optimizer steps
    master: torch.dtype | None  # `None` where the optimizer steps the stored weights themselves

    @classmethod
    def of(cls, dtype: torch.dtype, cast_to: torch.dtype | None = None) -> DTypes:
        wide = torch.promote_types(dtype, torch.float32)
        gathered = cast_to if cast_to and dtype == torch.float32 else dtype
        return cls(stored=dtype, gathered=gathered, reduced=wide, master=None if wide == dtype else wide)


@dataclass(frozen=True)
class Dequantized:
    """The matrix that a 4-bit weight stands for."""

    shape: torch.Size
    split: Shard | None


@dataclass(frozen=True)
class ParamSpec:
    """Where a parameter lives, and over which axes its gradient is reduced. No other layer decides either."""

    name: str
    shape: torch.Size  # of the whole
    dtypes: DTypes
    is_trainable: bool
    split: Shard | None  # over tp, with each rank's spans spelled out
    pp_stages: tuple[int, ...]  # more than one when tied across stages
    unit: str | None  # the layer or module that it is gathered with; `None` for a small one, which stays whole
    zero_stage: int
    is_paged: bool  # whole on the device only while its unit runs
    shard_axes: Axes  # its gradient is reduce-scattered over these, and its optimizer state sharded
    replicate_axes: Axes  # and then all-reduced over these
    experts: Shard | None = None  # its first dim over ep, with each rank's span spelled out
    dequantized: Dequantized | None = None  # for the codes of a 4-bit weight

    @property
    def matrix_shape(self) -> torch.Size:
        """Of the values that a product reads."""
        return self.dequantized.shape if self.dequantized else self.shape

    @property
    def matrix_split(self) -> Shard | None:
        return self.dequantized.split if self.dequantized else self.split

    @property
    def is_split(self) -> bool:
        """Whether a rank computes with a block of it only."""
        return self.split is not None or self.experts is not None

    @property
    def storage_axes(self) -> Axes:
        """Over these, the weights themselves are sharded."""
        return self.shard_axes if self.zero_stage == 3 else ()

    def local_shape(self, tp_index: int, ep_index: int = 0) -> torch.Size:
        """The first ep rank holds the most experts."""
        if not self.is_split:
            return self.shape
        shape = list(self.shape)
        for cut, index in ((self.split, tp_index), (self.experts, ep_index)):
            if cut is not None and cut.spans is not None:
                shape[cut.dim] = span_length(cut.spans[index])
        return torch.Size(shape)

    def is_owner(self, coordinates: Mapping[str, int], sharded_over: Axes) -> bool:
        """Of the ranks that hold the same elements, the first counts them in a norm and writes them to a file."""
        copies = {*self.shard_axes, *self.replicate_axes, *([] if self.split else ["tp"])}.difference(sharded_over)
        is_first_copy = not any(coordinates.get(axis) for axis in copies)
        return is_first_copy and coordinates["pp"] == self.pp_stages[0]
