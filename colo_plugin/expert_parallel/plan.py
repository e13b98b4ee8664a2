"""Decides which experts each rank holds. It reads shapes only, so it runs on a model with no weights."""

from __future__ import annotations

import torch
from torch import nn

from colo_plugin.params.structure import ModelStructure, is_linear
from colo_plugin.tensor.layout import Shard, even_spans


def count_experts(module: nn.Module) -> int:
    return module.get_parameter("down_proj").shape[0]


def plan_expert_parallel(structure: ModelStructure, ep: int) -> dict[nn.Parameter, Shard]:
    """The cut of each parameter that has one entry for each expert. With fewer experts than ranks, some get none."""
    cuts: dict[nn.Parameter, Shard] = {}
    for module in structure.experts if ep > 1 else ():
        cut = Shard(0, tuple((span,) for span in even_spans(count_experts(module), ep)))
        for owner in (member for member in module.modules() if not is_linear(member)):
            cuts |= {each: cut for each in owner.parameters(recurse=False) if _is_by_expert(each, module)}
    return cuts


def _is_by_expert(tensor: torch.Tensor, module: nn.Module) -> bool:
    """A vector as long as a row of features is taken for a norm's weight, which the experts share."""
    num_experts, *features = module.get_parameter("down_proj").shape
    return tensor.shape[:1] == (num_experts,) and (tensor.dim() > 1 or num_experts not in features)


def expert_problems(structure: ModelStructure, ep: int) -> list[str]:
    if ep == 1:
        return []
    if not structure.experts:
        name = getattr(structure.config, "model_type", None) or type(structure.root).__name__
        return [
            f"ep_degree needs experts that go through transformers' experts interface, and this {name} model has "
            "none. Remove ep_degree; zero_stage=3 and tp_degree shard any model."
        ]
    unsure = [
        f"ep_degree cannot tell whether {name} of {type(module).__name__} has an entry for each expert or for each "
        "feature, since they are equally many. Give it two dims, or remove ep_degree."
        for module in structure.experts
        for name, vector in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if vector.shape == (count_experts(module),) and not _is_by_expert(vector, module)
    ]
    buffers = [
        f"ep_degree cannot share out the buffer {name} of {type(module).__name__}, which has an entry for each "
        "expert. Make it a frozen parameter, or remove ep_degree."
        for module in structure.experts
        for name, buffer in module.named_buffers()
        if _is_by_expert(buffer, module)
    ]
    return (unsure + buffers)[:1]
