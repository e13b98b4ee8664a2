"""Vision-language models, on batches of which some have images, some have none, and some have both kinds of row."""

import functools
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoConfig

from colo_plugin.check.miniature import build_model, shrink_config
from colo_plugin.check.rows import image_rows, text_rows
from colo_plugin.hf.sharing import sharded_form
from colo_plugin.tensor_parallel.region import Mode
from tests.oracle import Oracle, each_layout
from tests.ranks import on_ranks
from tests.training import GLOBAL_BATCH, Job

IMAGE_INPUTS = ("pixel_values", "image_grid_thw", "image_sizes")
# The middle step has no image at all, so the tower gets no gradient in it.
HAS_IMAGE = [1, 1, 0, 0, 0, 1, 0, 0] + [0] * GLOBAL_BATCH + [0, 0, 1, 0, 1, 1, 0, 0]


def collate(rows):
    def joined(key):
        parts = [row[key] for row in rows if key in row]
        if key in IMAGE_INPUTS:
            return torch.cat(parts)
        filler = -100 if key == "labels" else 0
        return torch.nn.utils.rnn.pad_sequence([part[0] for part in parts], batch_first=True, padding_value=filler)

    return {key: joined(key) for key in sorted({key for row in rows for key in row})}


def gathered_blocks(trainer):
    """In the tower. It is none with the stock Trainer too."""
    if (sharded := sharded_form(trainer.model)) is None or sharded.plan.dims.tp == 1:
        return 0
    structure = sharded.structure
    towers = [stack for name, stack in structure.stacks.items() if name not in structure.text_stacks]
    members = {module for stack in towers for module in stack.modules()}
    regions = [region for region in sharded.regions if region.module in members]
    if sharded.engine.mesh.pp.index == 0:
        blocks = {module for module in members if type(module).__name__.endswith(("Attention", "MLP"))}
        assert blocks and blocks <= {region.module for region in regions}
    return sum(region.mode == Mode.GATHERED for region in regions)


@dataclass
class VisionJob(Job):
    def model(self):
        torch.manual_seed(0)
        model = build_model(shrink_config(AutoConfig.for_model(self.family), 2), with_vision=True)
        for weight in model.parameters():
            if weight.dim() > 1 and not weight.any():
                weight.data.normal_(std=0.02)  # a projector that starts at zero would hide the tower
        return model


@functools.cache
def oracle(family):
    def make_rows():
        model = VisionJob(family).model()
        kinds = text_rows(model, len(HAS_IMAGE)), image_rows(model, len(HAS_IMAGE))
        return [kinds[has_image][index] for index, has_image in enumerate(HAS_IMAGE)]

    args = dict(train_sampling_strategy="sequential", remove_unused_columns=False)
    (rows,) = on_ranks(1, make_rows)
    return Oracle(VisionJob(family, rows=rows, args=args, options=dict(data_collator=collate), after=gathered_blocks))


@each_layout()
def test_mixed_batches_train_like_one_process(num_ranks, plugin):
    oracle("llava").check(num_ranks, **plugin)


def test_a_tower_with_fused_projections_is_split_too():
    oracle("qwen2_5_vl").check(2, tp_degree=2, sequence_parallel=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "idefics3", "mistral3", "paligemma", "qwen2_vl", "qwen3_vl"])
def test_other_towers_are_split(family):
    oracle(family).check(2, tp_degree=2)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [dict(pp_degree=2), dict(zero_stage=3)], ids=str)
def test_a_split_tower_beside_another_axis(plugin):
    oracle("llava").check(4, tp_degree=2, **plugin)
