"""Jobs that the CPU tests and the GPU tests share."""

import json
from functools import partial
from pathlib import Path

import torch

from tests.training import DECODER, GLOBAL_BATCH, Job, assert_same_updates, token_rows, train

# 0.5 MB of weights, so 2 MB with gradients and Adam's state.
DEEP = DECODER | dict(num_hidden_layers=8, tie_word_embeddings=True)
IN_ORDER = dict(train_sampling_strategy="sequential")
RECOMPUTE = dict(gradient_checkpointing=True)


def skip_layers(model):
    """Each microbatch skips layers according to its tokens, and none ever runs the second layer."""
    seen = {}

    def note(module, args, kwargs):
        seen["sum"] = int(kwargs["input_ids"].sum())

    def maybe(index, forward, hidden, *args, **kwargs):
        return hidden if index == 1 or seen["sum"] >> index % 4 & 1 else forward(hidden, *args, **kwargs)

    model.config.use_cache = False
    model.register_forward_pre_hook(note, with_kwargs=True)
    for index, layer in enumerate(model.model.layers):
        layer.forward = partial(maybe, index, layer.forward)
    return model


def predictions(trainer):
    return torch.as_tensor(trainer.predict(token_rows(5, seed=3, lengths=(12, 13))).predictions)


def plain_job(config=DEEP, **args):
    return Job(config=config, args=RECOMPUTE | args, after=predictions)


def branching_job(config=DEEP, **args):
    return Job(config=config, args=RECOMPUTE | args, edit=skip_layers)


def growing_job(config=DEEP, **args):
    rows = token_rows(2 * GLOBAL_BATCH, lengths=(5, 7)) + token_rows(GLOBAL_BATCH, lengths=(40, 41))
    return Job(config=config, args=RECOMPUTE | IN_ORDER | args, rows=rows)


def check(oracle, folder, num_ranks, job=None, slack=1.0, **plugin):
    """Train like the oracle, and return each rank's entry in the memory report."""
    result, want, start = oracle.run
    ranks, got = train(job or oracle.job, num_ranks, plugin, folder)
    for rank in ranks:
        torch.testing.assert_close(rank, result, rtol=2e-4 * slack, atol=2e-5 * slack)
    assert_same_updates(start, got, want, 2e-3 * slack)
    return json.loads((Path(folder) / "colo_memory.json").read_text())["ranks"]


def moved_in_last_step(rank):
    return rank["last_step"]["host_to_device_bytes"] + rank["last_step"]["device_to_host_bytes"]
