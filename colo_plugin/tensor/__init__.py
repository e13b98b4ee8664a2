"""Tensors that lie across ranks."""

from colo_plugin.tensor import distspec
from colo_plugin.tensor.colo_tensor import ColoTensor, reshard, shard_tensor
from colo_plugin.tensor.layout import Partial, ProcessMesh, Replicate, Shard
from colo_plugin.tensor.process_group import ColoTensorSpec, ProcessGroup
from colo_plugin.tensor.sharded_tensor import ShardedTensor

__all__ = [
    "ColoTensor",
    "ColoTensorSpec",
    "Partial",
    "ProcessGroup",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "distspec",
    "reshard",
    "shard_tensor",
]
