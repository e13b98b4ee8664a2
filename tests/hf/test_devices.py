"""Ranks that would share a GPU are found through the launcher's variables and torch's store alone."""

import os
import socket
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from colo_plugin.hf import devices
from colo_plugin.hf.devices import gpu_problems
from tests.ranks import RanksFailed, on_connected_ranks

GPU = torch.device("cuda", 0)


def problems_on(gpus, num_visible=1, hosts=None, variables=None, may_use_store=True):
    """Each rank's problems, where rank r computes on the GPU `gpus[r]`. A variable set to `None` is removed."""

    def of_this_rank(value):
        return value[dist.get_rank()] if isinstance(value, list) else value

    def run():
        for name, value in ({"CUDA_VISIBLE_DEVICES": None} | (variables or {})).items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = str(of_this_rank(value))
        properties = SimpleNamespace(uuid=gpus[dist.get_rank()])
        store = dist.distributed_c10d._get_default_store()
        with (
            mock.patch.object(torch.cuda, "device_count", return_value=of_this_rank(num_visible)),
            mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
            mock.patch.object(socket, "gethostname", return_value=of_this_rank(hosts or "machine")),
            mock.patch.object(dist.distributed_c10d, "_get_default_store", return_value=store) as get_store,
        ):
            num_collectives = dist.group.WORLD._get_sequence_number_for_group()
            problems = gpu_problems(GPU)
            assert set(problems) <= set(gpu_problems(GPU))
            assert dist.group.WORLD._get_sequence_number_for_group() == num_collectives
        assert of_this_rank(may_use_store) or not get_store.called
        return " ".join(problems)

    return on_connected_ranks(len(gpus), run)


def test_two_ranks_on_one_gpu_are_both_refused_with_the_count_and_the_fix():
    for problem in problems_on("aa"):
        assert "2 ranks have only 1 GPU." in problem
        assert "--nproc_per_node" in problem
        assert "use_cpu=True" in problem


def test_a_slow_rank_reads_its_refusal_before_the_first_rank_ends_the_store():
    def run():
        store = dist.distributed_c10d._get_default_store()

        def slow_get(key):
            time.sleep(dist.get_rank())
            return store.get(key)

        slow_store = mock.Mock(wraps=store, get=slow_get)
        with (
            mock.patch.object(torch.cuda, "device_count", return_value=1),
            mock.patch.object(torch.cuda, "get_device_properties", return_value=SimpleNamespace(uuid="a")),
            mock.patch.object(dist.distributed_c10d, "_get_default_store", return_value=slow_store),
        ):
            raise ValueError(gpu_problems(GPU))

    with pytest.raises(RanksFailed) as failure:
        on_connected_ranks(2, run)
    assert ["2 ranks have only 1 GPU" in text for text in failure.value.errors.values()] == [True, True]


def test_too_few_gpus_that_all_ranks_see_are_refused_without_communication():
    assert all("3 ranks have only 2 GPUs" in text for text in problems_on("aba", num_visible=2, may_use_store=False))


def test_enough_gpus_need_no_communication():
    assert problems_on("ab", num_visible=2, may_use_store=False) == ["", ""]
    assert problems_on("aa", hosts=["x", "y"], variables={"LOCAL_WORLD_SIZE": 1}, may_use_store=False) == ["", ""]


@pytest.mark.parametrize("num_visible", [1, 2])
def test_ranks_that_see_only_their_own_gpus_are_accepted(num_visible):
    variables = {"CUDA_VISIBLE_DEVICES": "0,1"[: 2 * num_visible - 1], "LOCAL_RANK": 0}
    assert problems_on("abc", num_visible, variables=variables) == ["", "", ""]


def test_under_srun_only_the_crowded_machine_asks_and_is_refused():
    variables = {"LOCAL_WORLD_SIZE": None, "SLURM_STEP_TASKS_PER_NODE": "1(x2),2", "SLURM_NODEID": [0, 1, 2, 2]}
    problems = problems_on("abcc", hosts=list("xyzz"), variables=variables, may_use_store=[False, False, True, True])
    assert ["2 ranks have only 1 GPU" in text for text in problems] == [False, False, True, True]


def test_with_no_count_from_the_launcher_a_shared_gpu_is_still_found():
    variables = {"LOCAL_WORLD_SIZE": None}
    assert any("1 GPU" in text for text in problems_on("aa", variables=variables))
    assert "2 GPUs" in problems_on("aba", num_visible=2, variables=variables)[2]
    assert problems_on("ab", variables=variables) == ["", ""]


def test_a_peer_under_another_host_name_costs_one_wait_and_no_refusal(monkeypatch):
    monkeypatch.setattr(devices, "SECONDS_FOR_PEERS", 0.2)
    start = time.monotonic()
    assert problems_on("ab", hosts=["container-1", "container-2"]) == ["", ""]
    assert time.monotonic() - start < 30


def test_cpu_ranks_and_a_lone_process_have_no_problem():
    assert gpu_problems(GPU) == []
    assert on_connected_ranks(2, gpu_problems, torch.device("cpu")) == [[], []]


def test_contract_torchs_default_store_is_shared_and_appends():
    def run():
        store = dist.distributed_c10d._get_default_store()
        store.append("ranks", str(dist.get_rank()))
        dist.barrier()
        return sorted(store.get("ranks").decode())

    assert on_connected_ranks(2, run) == [["0", "1"], ["0", "1"]]
