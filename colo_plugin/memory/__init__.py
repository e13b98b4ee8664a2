"""Where tensors live, what they take, and what to evict."""

from colo_plugin.memory.policy import (
    AutoTensorPlacementPolicy,
    CPUTensorPlacementPolicy,
    CUDATensorPlacementPolicy,
    TensorPlacementPolicy,
    TensorPlacementPolicyFactory,
)
from colo_plugin.memory.stateful import StatefulTensor, TensorState
from colo_plugin.memory.stats import MemStatsCollector

__all__ = [
    "AutoTensorPlacementPolicy",
    "CPUTensorPlacementPolicy",
    "CUDATensorPlacementPolicy",
    "MemStatsCollector",
    "StatefulTensor",
    "TensorPlacementPolicy",
    "TensorPlacementPolicyFactory",
    "TensorState",
]
