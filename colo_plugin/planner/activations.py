"""The device memory that forward and backward passes take, beside the weights, gradients and optimizer state."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from colo_plugin.activations.tile_plan import mlp_tile_length
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.ops.loss_plan import plan_loss
from colo_plugin.pipeline.schedule import ORDERS, Step
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.layers import LayerShape
from colo_plugin.planner.shapes import ModelShape, StageShape

_GRADIENTS_SHARE = 0.4  # of what a layer keeps: the gradients inside its widest block, for a moment
_GATED_EXPERT = 4  # tensors of an expert's inner width that it keeps
_ROUTED_COPIES = 3  # of the rows that go to experts, for a moment: their gradient, weighted and sorted
_INTEGER_BYTES = 5 * 8  # for a token: its id, mask, position, label and shifted label


class Peak(NamedTuple):
    staying: int
    movable: int  # what `offload_activations` may keep on the host


class Activations:
    """For one layout. Sizes are bytes, for one microbatch on the busiest rank."""

    def __init__(self, shape: ModelShape, settings: Settings, work: Workload, hardware: Hardware) -> None:
        self.shape = shape
        self.settings = settings
        self.work = work
        self.device_bytes = hardware.device_bytes
        self.schedule = settings.pick_schedule(work.recomputes)
        self.num_microbatches = max(work.num_microbatches // ParallelDims.of(settings, hardware.num_devices).dp, 1)
        self.itemsize = 2 if work.autocasts else shape.itemsize
        self.fuses = settings.fuses(on_gpus=hardware.rates.is_gpu)
        self.trains_layers = shape.trains_layers and not work.lora_rank
        self.num_sequence_shards = settings.tp if settings.sequence_parallel else 1
        self.num_tokens = work.microbatch * math.ceil(work.length / settings.cp)
        self.num_hidden = self.num_tokens * shape.structure.width  # elements between two layers
        self.input_bytes = self.num_hidden * shape.itemsize / self.num_sequence_shards  # a layer's
        self.num_labels = max(int(self.num_tokens * work.labelled_share), 1)
        self.num_logits = self.num_labels * shape.vocabulary
        self.loss = plan_loss(hardware.device_bytes if hardware.rates.is_gpu else None, settings.offloads, self.fuses)
        self.num_kept_logits = self.loss.num_kept(self.num_logits)

    def _of_rms_norm(self, itemsize: int) -> int:
        """For each element, its output aside. Unfused, it keeps a float32 input, and what its weight multiplies."""
        return itemsize if self.fuses else 4 + itemsize * self.trains_layers

    def tile_length(self, layer: LayerShape) -> int:
        """The tokens that go through its MLP at a time."""
        if self.num_sequence_shards > 1:
            return self.num_tokens
        return mlp_tile_length(self.num_tokens, layer.mlp_width, self.itemsize, self.device_bytes)

    def _of_mlp(self, layer: LayerShape) -> float:
        """For a token. A product keeps its input only if its weight learns."""
        kept = layer.split_activations + layer.gate_width * (not self.fuses) + layer.mlp_width * self.trains_layers
        return kept * self.itemsize

    def _of_tile(self, layer: LayerShape) -> float:
        """What backward holds of a tiled MLP, whose forward pass keeps only its input."""
        length = self.tile_length(layer)
        return 2 * length * self._of_mlp(layer) if length < self.num_tokens else 0

    def kept_by(self, layer: LayerShape) -> float:
        """What its forward pass keeps for backward, if that does not recompute it."""
        is_tiled = self.tile_length(layer) < self.num_tokens
        return self.of_layer(layer) - is_tiled * self.num_tokens * self._of_mlp(layer)

    def of_layer(self, layer: LayerShape) -> float:
        """What its forward pass makes for backward."""
        itemsize = self.itemsize
        residual_itemsize = self.shape.itemsize
        split = self._of_mlp(layer)
        split += layer.head_norm_width * self._of_rms_norm(itemsize)
        split += self._of_attention(layer) * itemsize
        whole = layer.whole_activations * residual_itemsize
        whole += layer.rms_norm_width * self._of_rms_norm(residual_itemsize)
        whole += layer.layer_norm_width * (4 if self.work.autocasts else residual_itemsize)
        if self.trains_layers:
            whole += (layer.rms_norm_width + layer.layer_norm_width) * itemsize
        else:  # adapters compute in float32 without autocast
            split += layer.linear_inputs * (itemsize if self.work.autocasts else 4)
        return self.num_tokens * (split + whole / self.num_sequence_shards) + self.of_experts(layer)

    def of_experts(self, layer: LayerShape) -> float:
        """Their part of `of_layer`: each row's input and output, and what lies between."""
        inner = _GATED_EXPERT * layer.expert_width * layer.expert_load(self.settings.ep) * self.itemsize
        rows = 2 * layer.routed_width * self.shape.itemsize / self.num_sequence_shards
        return self.num_tokens * (inner + rows)

    def _of_attention(self, layer: LayerShape) -> float:
        """Elements for a token. Under cp, the output is kept both before and after its exchange."""
        queries, keys_and_values = layer.exchanged_widths(self.settings.cp)
        returned = layer.attention_width * (self.settings.cp > 1 and self.trains_layers)
        return 2 * queries + keys_and_values + returned

    def _in_backward(self, layer: LayerShape) -> float:
        """What its backward pass adds to all that the forward pass kept: in its MLP, or else in its attention."""
        kept = self.kept_by(layer)
        recomputed = kept - self.input_bytes * self.fuses  # a fused norm keeps the very input that is kept anyway
        in_mlp = _GRADIENTS_SHARE * kept + self._of_tile(layer)
        in_mlp += _ROUTED_COPIES * self.num_tokens * layer.routed_width * self.itemsize
        in_attention = self.num_tokens * self._of_attention(layer) * self.itemsize + self.input_bytes
        return recomputed * self.work.recomputes + max(in_mlp, in_attention)

    def _of_whole_rows(self, stage: StageShape) -> float:
        """The cosines and sines of RoPE and a batch's integer tensors, which cp does not split."""
        head_size = max(
            (layer.attention_width / layer.num_heads for layer in stage.layer_counts if layer.num_heads), default=0
        )
        return self.work.length * (2 * head_size * self.shape.itemsize + self.work.microbatch * _INTEGER_BYTES)

    def _of_loss(self) -> float:
        """With the gradient of its input, which is in float32 for one tile of the rows."""
        working = self.loss.working_bytes(self.num_labels, self.shape.vocabulary, self.itemsize)
        height = self.loss.height(self.num_tokens)
        gradient = (
            4 * height * self.shape.structure.width + (height < self.num_tokens) * self.num_hidden * self.itemsize
        )
        return working + self.num_kept_logits * self.itemsize + gradient

    def peak(self, alike: list[StageShape]) -> Peak:
        """Of the fullest among stages that differ only in their place in the pipeline."""
        stage = alike[0]
        boundary = self.input_bytes
        kept = len(stage.layers) * boundary if self.work.recomputes else stage.total(self.kept_by)
        passing = max(map(self._in_backward, stage.layer_counts), default=0.0)
        passing += self.shape.most_dequantized * self.itemsize
        if self.num_sequence_shards > 1:  # a block's input and a gradient, both gathered
            passing += 2 * self.num_hidden * self.itemsize
        if stage.is_last:
            final_norm = self.num_hidden * (self._of_rms_norm(self.shape.itemsize) + self.itemsize)
            passing = max(passing, final_norm + self._of_loss())
        if stage.dims.pp > 1:
            postponed = self.num_tokens * self.itemsize * stage.total(lambda layer: layer.linear_sides)
            kept = max(self._most_held(each, kept + boundary, postponed) for each in alike)
        passing += self._of_whole_rows(stage)
        if self.settings.offload_activations and self.work.recomputes:
            return Peak(int(passing + boundary), int(kept))  # the next input is on its way back
        return Peak(int(passing + kept), 0)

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
