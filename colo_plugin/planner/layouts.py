"""The values that each setting may take, for one model on some machines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from colo_plugin.comm.dims import GRADIENT, ZERO, ParallelDims, divisors, layout_problems
from colo_plugin.config import Settings
from colo_plugin.expert_parallel.plan import expert_problems
from colo_plugin.params.structure import ModelStructure
from colo_plugin.pipeline.partition import pipeline_problems
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.shapes import ModelShape


def keeps_batch(settings: Settings, work: Workload, hardware: Hardware) -> bool:
    """Whether the replicas get equal shares of a step's microbatches."""
    return work.num_microbatches % ParallelDims.of(settings, hardware.num_devices).dp == 0


class Layouts:
    """What the user gave stays as it is, and a layout that is not left open is the only one.

    Each list of values starts with the one that asks least of the model and the machines.
    """

    def __init__(self, structure: ModelStructure, given: Settings, hardware: Hardware) -> None:
        self.structure = structure
        self.given = given
        self.hardware = hardware
        self.is_open = given.leaves_layout_open
        self._shapes: dict[int, ModelShape] = {}

    def shape(self, settings: Settings) -> ModelShape:
        if settings.tp not in self._shapes:
            self._shapes[settings.tp] = ModelShape(self.structure, settings.tp)
        return self._shapes[settings.tp]

    def _dims(self, settings: Settings) -> ParallelDims:
        return ParallelDims.of(settings, self.hardware.num_devices)

    def _is_possible(self, settings: Settings) -> bool:
        problems = layout_problems(settings, self.hardware.num_devices)
        return not problems and not pipeline_problems(self.structure, settings)

    def degrees(self) -> Iterator[Settings]:
        """Each pair of tp and pp."""
        given = self.given
        if not self.is_open:
            yield given
            return
        for tp in divisors(self.hardware.per_machine):
            for pp in divisors(self.hardware.num_devices // tp):
                settings = replace(given, tp_degree=tp, pp_degree=pp, zero_stage=1 if given.zero_shard_degree else 0)
                if self._is_possible(settings):
                    yield settings

    def variants(self, degrees: Settings) -> Iterator[Settings]:
        """With each ep degree, ZeRO stage and schedule, and with and without sequence parallelism."""
        if not self.is_open:
            yield degrees
            return
        may_split_sequence = degrees.sequence_parallel is None and degrees.tp > 1 and degrees.cp == 1
        sequence = [None, True] if may_split_sequence else [degrees.sequence_parallel]
        for ep, sharded, splits_sequence in itertools.product(self._ep_degrees(degrees), self._zero(degrees), sequence):
            yield from self._schedules(replace(sharded, ep_degree=ep, sequence_parallel=splits_sequence))

    def _ep_degrees(self, degrees: Settings) -> list[int | None]:
        """With equal shares of the experts: the largest inside a machine, and the largest of all."""
        counts = [layer.num_experts for layer in self.shape(degrees).layers if layer.num_experts]
        if degrees.ep_degree is not None or not counts or expert_problems(self.structure, ep=2):
            return [degrees.ep_degree]
        largest = math.gcd(self._dims(degrees).size(*GRADIENT), *counts)
        within_machine = math.gcd(largest, self.hardware.per_machine // degrees.tp)
        return [None, *sorted({within_machine, largest} - {1})]

    def _zero(self, degrees: Settings) -> Iterator[Settings]:
        """Each ZeRO stage. On several machines, those that communicate every microbatch are also tried inside one."""
        dims = self._dims(degrees)
        highest = 2 if dims.pp > 1 else 3
        averaged = dims.size(*GRADIENT)
        within_machine = self.hardware.per_machine // dims.stride(ZERO[-1])
        can_be_hybrid = degrees.zero_shard_degree is None and within_machine in divisors(averaged)[1:-1]
        for zero_stage in range(degrees.zero, highest + 1) if averaged > 1 else [degrees.zero]:
            yield replace(degrees, zero_stage=zero_stage)
            if can_be_hybrid and zero_stage >= 2:
                yield replace(degrees, zero_stage=zero_stage, zero_shard_degree=within_machine)

    def _schedules(self, settings: Settings) -> Iterator[Settings]:
        """Not `gpipe`, which is no faster than `1f1b` and holds more."""
        if settings.pp == 1 or settings.schedule:
            yield settings
            return
        # `zero-bubble` is left out where a postponed weight gradient would hold a buffer that ZeRO or offloading frees.
        for schedule in sorted({"1f1b", "interleaved", settings.pick_schedule(recomputes=False)}):
            if self._is_possible(scheduled := replace(settings, schedule=schedule)):
                yield scheduled

    def cp_degrees(self, settings: Settings) -> list[int | None]:
        """No more than a rank has heads, since the others would idle through attention."""
        if not self.is_open or settings.cp_degree is not None or settings.sequence_parallel:
            return [settings.cp_degree]
        num_heads = self.shape(settings).fewest_heads
        return [None, *(cp for cp in divisors(self._dims(settings).dp) if 1 < cp <= num_heads)]

    def _may_offload(self, settings: Settings) -> bool:
        is_postponing = settings.schedule == "zero-bubble" and self.given.schedule is None
        return self.is_open and self.hardware.can_offload and not is_postponing

    def placements(self, settings: Settings) -> list[str | None]:
        return [None, "auto"] if settings.placement is None and self._may_offload(settings) else [settings.placement]

    def activation_offloads(self, settings: Settings, work: Workload) -> list[bool | None]:
        may_choose = settings.offload_activations is None and work.recomputes and self._may_offload(settings)
        return [None, True] if may_choose else [settings.offload_activations]
