"""Copies of a model and repeated runs, on a GPU."""

import copy
import gc
from dataclasses import replace

import pytest
import torch

from tests.cuda.gpus import on_gpus
from tests.cuda.jobs import GpuJob
from tests.training import pad

pytestmark = pytest.mark.cuda

JOB = GpuJob(args=dict(max_steps=1, gradient_accumulation_steps=1))


def test_an_offloaded_model_is_copied_and_handed_on_and_its_memory_comes_back(tmp_path):
    def loss_of(model):
        with torch.no_grad():
            return model(**{key: value.cuda() for key, value in pad(JOB.rows[:2]).items()}).loss.item()

    def run_three_times(plugin):
        first = JOB.make_trainer(tmp_path, 1, plugin)
        first.train()
        model = first.model
        twin = copy.deepcopy(model.model.layers[0].mlp)  # the virtual GPU cannot copy a buffer
        replace(JOB, edit=lambda _: model).make_trainer(tmp_path).train()
        first.train()
        return [twin(torch.ones(twin.hidden_size, device="cuda")).norm().item(), loss_of(model)]

    def run():
        results = []
        for plugin in (None, dict(placement="cpu")):
            losses = run_three_times(plugin)
            gc.collect()
            results.append((losses, torch.cuda.memory_allocated()))
        return results

    (((want, before), (got, after)),) = on_gpus(1, run)
    assert got == pytest.approx(want, rel=1e-4)
    assert after <= before
