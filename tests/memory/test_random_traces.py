import random

import pytest
import torch

from colo_plugin.memory import MemStatsCollector, StatefulTensor, TensorPlacementPolicyFactory, TensorState
from colo_plugin.memory.emulated import EmulatedDevice


def drive(name, seed):
    """Three steps of a random trace, whose entries are a few tensors to change and some scratch memory."""
    draw = random.Random(seed)
    sizes = [draw.randint(1, 60) for _ in range(draw.randint(3, 12))]
    trace = [(draw.sample(range(len(sizes)), draw.randint(1, 3)), draw.randint(0, 40)) for _ in range(20)]
    least = max(sum(sizes[index] for index in used) + scratch for used, scratch in trace)
    least = max(least, 50)  # so that the scratch is within the warm-up's share
    device = EmulatedDevice(sum(sizes) + 40 if name == "cuda" else least + draw.choice([0, 0, 30, sum(sizes)]))
    collector = MemStatsCollector(device)
    policy = TensorPlacementPolicyFactory.create(name)(collector)
    tensors = [StatefulTensor(torch.zeros(size, dtype=torch.uint8), device, "host") for size in sizes]
    uses, counts = [[tensors[index] for index in used] for used, _ in trace], [0] * len(sizes)
    for step in range(3):
        for position, (used, scratch) in enumerate(trace):
            collector.sample()
            for tensor in uses[position]:
                if tensor.place == "device":
                    tensor.trans_state(TensorState.COMPUTE)
            demand = sum(tensor.nbytes for tensor in uses[position] if tensor.place == "host")
            policy.evict_tensors(draw.sample(tensors, len(tensors)), demand, step == 0, uses, position)
            assert all(tensor.place == "device" for tensor in tensors if tensor.state == TensorState.COMPUTE)
            collector.note_model_data()
            for tensor in uses[position]:
                tensor.trans_state(TensorState.COMPUTE)
            collector.note_model_data()
            with device.computing():
                torch.zeros(scratch, dtype=torch.uint8)
                for index in used:
                    tensors[index].payload.add_(1)
                    tensors[index].trans_state(TensorState.HOLD)
                    counts[index] += 1
        collector.finish_step()
    assert device.peak <= device.capacity
    assert [tensor.payload.tolist() for tensor in tensors] == [[n] * s for n, s in zip(counts, sizes, strict=True)]
    return device.moved["host"]


@pytest.mark.parametrize("name", ["cpu", "cuda", "auto"])
def test_no_trace_overflows_evicts_a_tensor_in_compute_or_loses_a_value(name):
    evicted = [drive(name, seed) for seed in range(60)]
    assert any(evicted) == (name != "cuda")
