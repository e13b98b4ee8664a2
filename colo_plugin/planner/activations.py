"""The device memory that forward and backward passes take, beside the weights, gradients and optimizer state."""

from __future__ import annotations

from functools import lru_cache

from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.ops.loss_plan import plan_loss
from colo_plugin.pipeline.schedule import ORDERS, Step
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.shapes import LayerShape, ModelShape, StageShape


class Activations:
    """For one layout. Sizes are bytes, for one microbatch on the busiest rank."""

    def __init__(self, shape: ModelShape, settings: Settings, work: Workload, hardware: Hardware) -> None:
        self.shape = shape
        self.settings = settings
        self.work = work
        self.schedule = settings.pick_schedule(work.recomputes)
        self.num_microbatches = max(work.num_microbatches // ParallelDims.of(settings, hardware.num_devices).dp, 1)
        self.itemsize = 2 if work.autocasts else shape.itemsize
        self.num_sequence_shards = settings.tp if settings.sequence_parallel else 1
        self.boundary = work.num_tokens * shape.structure.width * shape.itemsize
        self.num_labels = max(int(work.num_tokens * work.labelled_share), 1)
        self.num_logits = self.num_labels * shape.vocabulary
        self.loss = plan_loss(None, settings.offloads, is_compiled=False)
        self.keeps_logits = self.loss.keeps(self.num_logits)

    def of_layer(self, layer: LayerShape) -> float:
        """What its forward pass keeps for backward, if that does not recompute it."""
        # Norms keep float32 copies whatever the dtype.
        whole = layer.whole_activations * (self.itemsize + 8) / 3 / self.num_sequence_shards
        return self.work.num_tokens * (layer.split_activations * self.itemsize + whole)

    def _of_loss(self) -> float:
        block = min(self.num_labels * self.loss.width(self.num_labels), self.num_logits)
        return 4 * (2 * block + (self.num_logits if self.keeps_logits else block)) + 2 * self.boundary

    def peak(self, stage: StageShape) -> int:
        largest = max(map(self.of_layer, stage.layer_counts), default=0.0)
        inputs = len(stage.layers) * self.boundary / self.num_sequence_shards
        kept = inputs if self.work.recomputes else stage.total(self.of_layer)
        passing = largest * (1.3 if self.work.recomputes else 0.3)  # what a backward pass adds for a moment
        if stage.is_last:
            passing = max(passing, self._of_loss())
            kept += 4 * self.boundary
        if stage.dims.pp > 1:
            postponed = self.work.num_tokens * self.itemsize * stage.total(lambda layer: layer.linear_sides)
            kept = self._most_held(stage, kept, postponed)
        return int(kept + passing)

    def _most_held(self, stage: StageShape, kept: float, postponed: float) -> float:
        count = self.num_microbatches if self.schedule == "gpipe" else min(self.num_microbatches, 3 * stage.dims.pp)
        states = _microbatches_held(self.schedule, stage.index, stage.dims.pp, count)
        most = max(num_kept * kept + num_postponed * postponed for num_kept, num_postponed in states)
        return most / self.settings.virtual_stages_per_rank


@lru_cache(maxsize=4096)
def _microbatches_held(schedule: str, pp_stage: int, num_stages: int, count: int) -> frozenset[tuple[int, int]]:
    """At each moment, how many await their input gradient, and how many only their weight gradient."""
    states = set()
    num_kept = num_postponed = 0
    for step, _, _ in ORDERS[schedule](pp_stage, num_stages, count):
        num_kept += (step == Step.FORWARD) - (step in (Step.BACKWARD, Step.INPUT_GRADIENT))
        num_postponed += (step == Step.INPUT_GRADIENT) - (step == Step.WEIGHT_GRADIENT)
        states.add((num_kept, num_postponed))
    return frozenset(states)
