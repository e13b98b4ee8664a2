"""Model data moves between the host and the GPU, and the trained model is still the stock Trainer's."""

import mmap
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from colo_plugin.memory import StatefulTensor, TensorState, host_worker
from colo_plugin.memory.choice import default_device
from colo_plugin.memory.host_worker import HostWorker
from colo_plugin.memory.pinned import pinned_empty
from tests.cuda.gpus import on_gpus, virtual_gpu
from tests.cuda.jobs import PLAIN, RECOMPUTING, SHALLOW, GpuJob, check
from tests.oracle import Oracle
from tests.training import GLOBAL_BATCH, token_rows
from tests.zero.jobs import IN_ORDER, RECOMPUTE, moved_in_last_step, predictions, skip_layers

pytestmark = pytest.mark.cuda

if virtual_gpu:
    # 150 MB with gradients and Adam's state, since the allocator takes the device's memory 20 MiB at a time.
    SIZES = dict(hidden_size=256, intermediate_size=2048, num_hidden_layers=6)
    LIMIT = 108 * 2**20
else:
    # 720 MiB, so that a limit means something beside cuBLAS's workspaces.
    SIZES = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=12, head_dim=128)
    LIMIT = 300 * 2**20

# The last step's rows are longer than any that the placement has seen.
ROWS = token_rows(2 * GLOBAL_BATCH, lengths=(5, 7)) + token_rows(GLOBAL_BATCH, lengths=(40, 41))
LARGE = GpuJob(config=SHALLOW | SIZES | dict(initializer_range=0.02), args=RECOMPUTE | IN_ORDER, rows=ROWS)
TOO_LARGE = {"growing": Oracle(LARGE), "branching": Oracle(replace(LARGE, edit=skip_layers))}


@pytest.mark.parametrize(("num_ranks", "zero_stage"), [(1, 0), (2, 2), (2, 3)])
def test_cpu_placement_keeps_the_optimizer_on_the_host(num_ranks, zero_stage):
    for rank in check(RECOMPUTING, num_ranks, zero_stage=zero_stage, placement="cpu"):
        assert moved_in_last_step(rank)
        assert rank["host"]["optimizer"] > rank["device"]["optimizer"]


@pytest.mark.parametrize("placement", ["cuda", "auto"])
def test_nothing_moves_when_all_fits(placement):
    (rank,) = check(PLAIN, 1, placement=placement)
    assert not moved_in_last_step(rank)


def assert_auto_stays_within_the_limit(oracle, num_ranks):
    for rank in check(oracle, num_ranks, zero_stage=3, placement="auto", device_memory=LIMIT):
        assert 0 < rank["peak_device_bytes"] <= LIMIT
        assert moved_in_last_step(rank)


@pytest.mark.parametrize("name", TOO_LARGE)
def test_auto_stays_within_the_limit(name):
    assert_auto_stays_within_the_limit(TOO_LARGE[name], 1)


def test_auto_serves_ranks_that_skip_different_layers():
    """One rank asks for a gather of weights that the other still holds and computes with."""
    assert_auto_stays_within_the_limit(TOO_LARGE["branching"], 2)


def test_pinned_memory_is_not_rounded_up_to_a_power_of_two():
    numel = 2**18 + 3

    def run():
        tensor = pinned_empty(numel, torch.float32).fill_(2)
        return tensor.is_pinned(), tensor.untyped_storage().nbytes() - tensor.nbytes, tensor.cuda().sum().item()

    ((is_pinned, spare, total),) = on_gpus(1, run)
    assert (is_pinned, total) == (True, 2 * numel)
    assert spare < mmap.PAGESIZE


def test_a_forked_worker_does_not_inherit_pinned_memory():
    def is_inherited(address):
        if not (child := os.fork()):
            spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
            os._exit(any(int(start, 16) <= address < int(stop, 16) for start, stop in spans))
        return bool(os.waitpid(child, 0)[1])

    def run():
        tensors = [pinned_empty(2**18, torch.float32), torch.zeros(2**18)]
        tensors[0].zero_().cuda().sum()
        return [is_inherited(tensor.data_ptr()) for tensor in tensors]

    assert on_gpus(1, run) == [[False, True]]


def test_a_gradient_is_added_on_the_host_piece_by_piece(monkeypatch):
    monkeypatch.setattr(host_worker, "STAGING_BYTES", 64)

    def run():
        total = torch.ones(70)
        wait = default_device().add_to_host(total, torch.arange(70.0, device="cuda") * 2)
        wait()
        return total

    torch.testing.assert_close(on_gpus(1, run), [torch.arange(70.0) * 2 + 1])


def test_the_host_steps_in_the_background_like_stock(monkeypatch):
    """Each of its tasks is late, so a read that did not wait for one would get the old weights."""
    submit, delayed = HostWorker.submit, []

    def submit_late(self, task):
        delayed.append(getattr(task, "__name__", ""))
        submit(self, partial(time.sleep, 0.02))
        return submit(self, task)

    def after(trainer):
        assert "update" in delayed or not hasattr(trainer, "colo")
        return predictions(trainer)

    monkeypatch.setattr(HostWorker, "submit", submit_late)
    check(Oracle(GpuJob(args=dict(max_steps=4), after=after)), 1, placement="cpu")


def test_copies_are_pinned_and_ordered_after_queued_kernels():
    # A real GPU shows a missing wait only if its kernels are slow. The virtual one shows it at any size.
    size = 2**8 if virtual_gpu else 2**26

    def run():
        tensor = StatefulTensor(torch.zeros(size, device="cuda"))
        for _ in range(3):
            tensor.trans_state(TensorState.COMPUTE)
            for _ in range(50):
                tensor.payload.add_(1)
            tensor.trans_state(TensorState.HOLD)
            tensor.evict()
        return tensor.payload.is_pinned(), tensor.payload.unique().tolist(), torch.cuda.memory_allocated()

    assert on_gpus(1, run) == [(True, [150], 0)]
