"""The virtual GPU catches what the other tests rely on it to catch."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.cuda import hub_kernels
from tests.cuda.gpus import on_gpus, show_gpus, virtual_gpu
from tests.cuda.jobs import GpuJob
from tests.ranks import RanksFailed, on_ranks
from tests.training import train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not virtual_gpu, reason="the virtual GPU is not in use")]

RACES = {
    "host's thread": r"upload on a side stream .* races with mul_ on a thread of a pool",
    "block's last owner": r"upload on a side stream .* races with the block's last owner",
    "upload": r"mul on the default stream .* races with upload",
    "kernel": r"download on a side stream .* races with mul",
    "free": r"a free .* races with download",
    "download": r"sum on the host .* races with download",
}


def stage_through_the_device(omitted=None):
    """Upload, compute and download on three streams, with one of the waits left out."""

    def wait(name, action, *args):
        if name != omitted:
            action(*args)

    compute = torch.cuda.current_stream()
    up = torch.cuda.Stream()
    down = torch.cuda.Stream()
    source = torch.ones(8).pin_memory()
    result = torch.ones(8).pin_memory()
    update = ThreadPoolExecutor().submit(source.mul_, 2)
    while not update.done():  # so that the detector, not chance, has to find it
        time.sleep(0.01)
    wait("host's thread", update.result)
    torch.ones(8, device="cuda").sum()
    staged = torch.empty(8, device="cuda")
    wait("block's last owner", up.wait_stream, compute)
    with torch.cuda.stream(up):
        staged.copy_(source, non_blocking=True)
    wait("upload", compute.wait_stream, up)
    doubled = staged * 2
    wait("kernel", down.wait_stream, compute)
    with torch.cuda.stream(down):
        result.copy_(doubled, non_blocking=True)
    wait("free", doubled.record_stream, down)
    del doubled
    staged.neg()
    wait("download", down.synchronize)
    return result.sum().item()


def test_a_program_with_every_wait_has_no_race():
    assert on_gpus(1, stage_through_the_device) == [32]


@pytest.mark.parametrize("omitted", RACES)
def test_each_omitted_wait_is_a_race(omitted):
    with pytest.raises(RanksFailed, match=RACES[omitted]):
        on_gpus(1, stage_through_the_device, omitted)


def test_offloading_races_once_its_streams_stop_waiting():
    def drop_waits(model):
        torch.cuda.Stream.wait_event = torch.cuda.Stream.wait_stream = torch.cuda.Event.wait = lambda *args: None
        return model

    with pytest.raises(RanksFailed, match="races with"):
        train(GpuJob(args=dict(max_steps=1), edit=drop_waits), 1, dict(placement="cpu"))


def test_a_job_that_stays_on_the_cpu_fails():
    with pytest.raises(RanksFailed, match="AssertionError: it never used the GPU"):
        on_gpus(1, lambda: torch.ones(2).sum())


def test_a_kernels_fault_fails_the_job_even_if_it_is_caught():
    def run():
        with contextlib.suppress(RuntimeError):
            hub_kernels.launch("RMSNorm", [torch.ones(2, device="cuda"), torch.ones(2)])

    with pytest.raises(RanksFailed, match="RMSNorm got no device pointer"):
        on_gpus(1, run)


def test_kernels_keep_cudas_rules():
    def run():
        assert torch.empty(4, device="cuda").isnan().all()
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda") + torch.ones(2)
        torch.cuda.set_per_process_memory_fraction(2**26 / virtual_gpu.run.machine.memory)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**27, dtype=torch.uint8, device="cuda")

    on_gpus(1, run)


def connect():
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return dist.get_rank()


def test_a_wait_on_the_host_that_timed_out_can_be_repeated():
    def run():
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        total = torch.ones(2)
        if dist.get_rank() == 0:
            work = dist.all_reduce(total, async_op=True)
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=10))
            store.set("rank 0 gave up once", "")
            work.wait()
        else:
            store.wait(["rank 0 gave up once"])
            dist.all_reduce(total)
        return total.cuda().tolist()

    assert on_gpus(2, run) == [[2, 2]] * 2


def test_nccl_takes_only_contiguous_gpu_tensors():
    def run():
        rank = connect()
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2))
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce(torch.ones(2, 2, device="cuda").t())
        total = torch.full((2,), rank + 1.0, device="cuda")
        dist.all_reduce(total)
        return total.tolist()

    assert on_gpus(2, run) == [[3, 3], [3, 3]]


def test_nccl_refuses_two_ranks_on_one_gpu():
    def run():
        show_gpus(1)
        connect()
        dist.all_reduce(torch.ones(2, device="cuda"))

    with pytest.raises(RanksFailed, match="Duplicate GPU"):
        on_ranks(2, run)


def test_nccl_matches_transfers_by_order_and_ignores_tags():
    def run():
        rank = connect()
        tensors = {tag: torch.full((1,), float(tag), device="cuda") for tag in (1, 2)}
        if rank == 0:
            for tag in (1, 2):
                dist.send(tensors[tag], 1, tag=tag)
        else:
            for tag in (2, 1):
                dist.recv(tensors[tag], 0, tag=tag)
        return {tag: tensor.item() for tag, tensor in tensors.items()}

    assert on_gpus(2, run) == [{1: 1, 2: 2}, {1: 2, 2: 1}]


def test_nccl_rounds_a_sum_at_each_hop_of_the_ring():
    def run():
        rank = connect()
        # In bf16, 256 + 1 is 256. Only the stretch that adds the two ones first keeps them.
        total = torch.full((3,), 1.0 if rank else 256.0, dtype=torch.bfloat16, device="cuda")
        dist.all_reduce(total)
        return total.tolist()

    assert on_gpus(3, run) == [[258, 256, 256]] * 3


def test_reading_a_collectives_result_before_its_wait_is_a_race():
    def run():
        connect()
        total = torch.ones(2, device="cuda")
        work = dist.all_reduce(total, async_op=True)
        total.neg()
        work.wait()

    with pytest.raises(RanksFailed, match=r"neg on the default stream .* races with all_reduce"):
        on_gpus(2, run)
