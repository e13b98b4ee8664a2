"""Every decision about a model's parameters, made from shapes alone. The engine and the planner both read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from colo_plugin.comm.dims import EXPERT_GRADIENT, EXPERT_ZERO, GRADIENT, ZERO, ParallelDims
from colo_plugin.config import Settings
from colo_plugin.expert_parallel.plan import plan_expert_parallel
from colo_plugin.params.four_bit import CODES, FourBitFormat
from colo_plugin.params.spec import Dequantized, DTypes, ParamSpec
from colo_plugin.params.structure import ModelStructure
from colo_plugin.pipeline.partition import Partition, assign_buffers, assign_stages, partition_layers
from colo_plugin.tensor_parallel.plan import TensorPlan, plan_tensor_parallel
from colo_plugin.zero.chunking import ChunkSpec, group_into_chunks


@dataclass(frozen=True)
class Plan:
    """The same on every rank. It names modules and parameters, and holds no values."""

    dims: ParallelDims
    specs: Mapping[str, ParamSpec]
    tensor_parallel: TensorPlan
    partition: Partition
    buffer_stages: Mapping[str, int]  # the pipeline stage that updates each buffer

    @cached_property
    def chunks(self) -> list[list[ChunkSpec]]:
        """Each pipeline stage's."""
        return [
            group_into_chunks([spec for spec in self.specs.values() if pp_stage in spec.pp_stages], self.dims)
            for pp_stage in range(self.dims.pp)
        ]


def build_plan(
    structure: ModelStructure,
    settings: Settings,
    dims: ParallelDims,
    read_early: frozenset[str] = frozenset(),
    tensor_parallel: TensorPlan | None = None,
    autocast_dtype: torch.dtype | None = None,
) -> Plan:
    """`read_early` names parameters and buffers seen in use before the first layer, which the first stage then holds.

    `tensor_parallel` is slow to find, so that of an earlier plan with the same tp degree may be passed in.
    """
    tensor_parallel = tensor_parallel or plan_tensor_parallel(structure, dims.tp)
    partition = partition_layers(structure, settings)
    pp_stages = assign_stages(structure, partition, read_early)
    experts = plan_expert_parallel(structure, dims.ep)
    multiplying = {*structure.linears, *structure.embeddings}
    read_as_stored = {name for _, module, name in structure.uses if module not in multiplying}

    def specify(name: str, parameter: nn.Parameter) -> ParamSpec:
        # Norms and biases are too small to be worth moving, so they stay whole and on the device.
        is_small = parameter.dim() < 2
        zero_axes, gradient_axes = (EXPERT_ZERO, EXPERT_GRADIENT) if parameter in experts else (ZERO, GRADIENT)
        job_zero_stage = settings.zero if dims.size(*zero_axes) > 1 else 0
        zero_stage = min(job_zero_stage, 1) if is_small else job_zero_stage
        shard_axes = zero_axes if zero_stage else ()
        is_paged = not is_small and (zero_stage == 3 or settings.offloads)
        is_cast = is_paged and (name not in read_as_stored or (parameter in experts and parameter.dim() == 3))
        return ParamSpec(
            name=name,
            shape=parameter.shape,
            dtypes=DTypes.of(parameter.dtype, autocast_dtype if is_cast else None),
            is_trainable=parameter.requires_grad,
            split=tensor_parallel.splits.get(parameter),
            pp_stages=pp_stages[name],
            unit=None if is_small else structure.unit_of(name),
            zero_stage=zero_stage,
            is_paged=is_paged,
            shard_axes=shard_axes,
            replicate_axes=tuple(axis for axis in gradient_axes if axis not in shard_axes),
            experts=experts.get(parameter),
        )

    specs: dict[str, ParamSpec] = {}
    for name, parameter in structure.parameters.items():
        if format := structure.four_bit.get(parameter):
            specs |= _four_bit_specs(specify(name, parameter), format)
        elif name not in specs:
            specs[name] = specify(name, parameter)
    return Plan(dims, specs, tensor_parallel, partition, assign_buffers(structure, partition, pp_stages, read_early))


def _four_bit_specs(matrix: ParamSpec, format: FourBitFormat) -> dict[str, ParamSpec]:
    """Its parts go wherever the matrix would. They are alike in dtype, so one all-gather brings them all."""
    specs = [
        replace(
            matrix,
            name=matrix.name.removesuffix(CODES) + part,
            shape=shape,
            dtypes=DTypes.of(torch.uint8),
            is_trainable=False,
            split=format.part_split(part, matrix.split),
            dequantized=Dequantized(format.shape, matrix.split) if part == CODES else None,
        )
        for part, shape in format.part_shapes.items()
    ]
    return {spec.name: spec for spec in specs}
