"""A small mixture of experts, whose five experts divide evenly among no number of ranks."""

import torch

from tests.training import DECODER, GLOBAL_BATCH, Job, token_rows

FIVE = DECODER | dict(num_hidden_layers=2, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=24)


def moe_job(config=FIVE, args=None, **fields):
    return Job("qwen3_moe", config, args=dict(max_steps=2) | (args or {}), rows=token_rows(2 * GLOBAL_BATCH), **fields)


def experts_of(model, layer=0):
    return model.model.layers[layer].mlp.experts


@torch.no_grad()
def starve(model):
    """With equal scores, every token goes to the same two experts."""
    for layer in model.model.layers:
        layer.mlp.gate.weight.zero_().requires_grad_(False)
    return model
