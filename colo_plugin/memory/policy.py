"""What to evict from the device. The tensors themselves move the bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from colo_plugin.memory.device import OutOfDeviceMemory, Place
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.memory.stats import MemStatsCollector

WARMUP_NON_MODEL_SHARE = 0.8  # of the device, until a step has been measured
WARMUP_INPUTS_A_LAYER = 24  # a generous guess at the peak of a layer's backward pass, in sizes of its input
Uses = Sequence[StatefulTensor | Sequence[StatefulTensor]]


def farthest_first(tensors: Sequence[StatefulTensor], compute_list: Uses, compute_idx: int) -> list[StatefulTensor]:
    """Order by next use. The list is cyclic: what has no later use in this step is next used early in the next."""
    unseen, soonest_first = dict.fromkeys(tensors), []
    for offset in range(1, len(compute_list) + 1):
        if len(unseen) <= 1:  # the order is settled, so a step of many microbatches is not read to its end
            break
        entry = compute_list[(compute_idx + offset) % len(compute_list)]
        for tensor in [entry] if isinstance(entry, StatefulTensor) else entry:
            if tensor in unseen:
                del unseen[tensor]
                soonest_first.append(tensor)
    return [*unseen, *reversed(soonest_first)]


class TensorPlacementPolicy(ABC):
    """Decides which held tensors leave the device. The tensors move their own bytes."""

    def __init__(self, mem_stats_collector: MemStatsCollector | None = None) -> None:
        self.collector = mem_stats_collector or MemStatsCollector()
        self.device = self.collector.device

    @abstractmethod
    def evict_tensors(
        self,
        hold_cuda_tensor_list: Sequence[StatefulTensor],
        cuda_demand: int = 0,
        warmup: bool = True,
        compute_list: Uses = (),
        compute_idx: int = 0,
    ) -> int:
        """Make room for `cuda_demand` more bytes, and return the bytes freed."""


def _evictable(tensors: Sequence[StatefulTensor]) -> list[StatefulTensor]:
    return [tensor for tensor in tensors if tensor.state == TensorState.HOLD and tensor.place == Place.DEVICE]


def _evict(tensors: Sequence[StatefulTensor], enough: float) -> int:
    freed = 0
    for tensor in tensors:
        if freed >= enough:
            break
        freed += tensor.nbytes
        tensor.evict()
    return freed


class CPUTensorPlacementPolicy(TensorPlacementPolicy):
    """Evicts every held tensor."""

    def evict_tensors(self, hold_cuda_tensor_list: Sequence[StatefulTensor], *args: object, **kwargs: object) -> int:
        return _evict(_evictable(hold_cuda_tensor_list), float("inf"))


class CUDATensorPlacementPolicy(TensorPlacementPolicy):
    """Evicts nothing."""

    def __init__(self, mem_stats_collector: MemStatsCollector | None = None) -> None:
        super().__init__(mem_stats_collector)
        if not self.device.is_separate:
            raise RuntimeError("The cuda policy needs a device, and there is no GPU and no emulated one.")

    def evict_tensors(self, *args: object, **kwargs: object) -> int:
        return 0


class AutoTensorPlacementPolicy(TensorPlacementPolicy):
    """Evicts only what the demand needs: in the given order during warm-up, then by farthest next use."""

    def __init__(
        self,
        mem_stats_collector: MemStatsCollector | None = None,
        warmup_non_model_data_ratio: float = WARMUP_NON_MODEL_SHARE,
        *,
        agree: Callable[[int], int] = int,
    ) -> None:
        """`agree` turns this rank's count of bytes into one figure for all the ranks that must evict alike."""
        super().__init__(mem_stats_collector)
        self.warmup_non_model_data_ratio = warmup_non_model_data_ratio
        self.agree = agree

    def excess(self, cuda_demand: int, warmup: bool) -> int:
        """By how many bytes the demand would pass the room for model data."""
        expected = self.collector.next_period_non_model_data_usage("cuda")
        if warmup:
            expected = max(expected, self._unmeasured() + self.collector.spillable_bytes())
        return self.agree(self.device.model_bytes() + cuda_demand + expected - self.device.capacity)

    def _unmeasured(self) -> int:
        """What a layer may take during the warm-up. One of a very long row may take all of the device."""
        capacity, spillable = self.device.capacity, self.device.spillable
        of_long_row = min(WARMUP_INPUTS_A_LAYER * spillable.input_bytes, capacity) if spillable else 0
        return max(int(capacity * self.warmup_non_model_data_ratio), of_long_row)

    def eviction_order(self, held: list[StatefulTensor], compute_list: Uses, compute_idx: int) -> list[StatefulTensor]:
        return farthest_first(held, compute_list, compute_idx)

    def evict_tensors(
        self,
        hold_cuda_tensor_list: Sequence[StatefulTensor],
        cuda_demand: int = 0,
        warmup: bool = True,
        compute_list: Uses = (),
        compute_idx: int = 0,
    ) -> int:
        excess = self.excess(cuda_demand, warmup)
        if excess <= 0:
            return 0
        held = _evictable(hold_cuda_tensor_list)
        freed = _evict(held if warmup else self.eviction_order(held, compute_list, compute_idx), excess)
        if self.device.model_bytes() + cuda_demand > self.device.capacity:
            raise OutOfDeviceMemory(
                f"{cuda_demand} more bytes are needed and {freed} were freed, but {self.device.model_bytes()} of "
                f"the device's {self.device.capacity} are in use."
            )
        return freed


class TensorPlacementPolicyFactory:
    @staticmethod
    def create(name: str) -> type[TensorPlacementPolicy]:
        policies: dict[str, type[TensorPlacementPolicy]] = {
            "cpu": CPUTensorPlacementPolicy,
            "cuda": CUDATensorPlacementPolicy,
            "auto": AutoTensorPlacementPolicy,
        }
        if name not in policies:
            raise TypeError(f"{name!r} is not a placement policy. Choose from {', '.join(policies)}.")
        return policies[name]
