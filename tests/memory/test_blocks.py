import pytest
import torch

from colo_plugin.memory import (
    AutoTensorPlacementPolicy,
    CPUTensorPlacementPolicy,
    CUDATensorPlacementPolicy,
    MemStatsCollector,
    StatefulTensor,
    TensorPlacementPolicy,
    TensorPlacementPolicyFactory,
    TensorState,
)
from colo_plugin.memory.device import Device
from colo_plugin.memory.emulated import EmulatedDevice


def held(device, count, nbytes=100):
    return [StatefulTensor(torch.full((nbytes,), index, dtype=torch.uint8), device) for index in range(count)]


def on_host(tensors):
    return [index for index, tensor in enumerate(tensors) if tensor.place == "host"]


def test_only_the_listed_state_changes_are_legal():
    tensor = StatefulTensor(device=EmulatedDevice(100))
    with pytest.raises(RuntimeError, match="from free to compute"):
        tensor.trans_state(TensorState.COMPUTE)
    with pytest.raises(RuntimeError, match="needs a payload"):
        tensor.trans_state(TensorState.HOLD)
    tensor.hold(torch.ones(4))
    tensor.trans_state(TensorState.COMPUTE)
    with pytest.raises(RuntimeError, match="from compute to free"):
        tensor.trans_state(TensorState.FREE)
    with pytest.raises(RuntimeError, match="in compute cannot leave"):
        tensor.evict()
    tensor.trans_state(TensorState.HOLD)
    tensor.trans_state(TensorState.FREE)
    assert tensor.payload is None and tensor.device.used() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_moving_copies_the_value_and_frees_the_source(dtype):
    device, value = EmulatedDevice(1000), torch.arange(12).view(3, 4).to(dtype)
    tensor = StatefulTensor(value.clone(), device)
    tensor.evict()
    assert (device.used(), device.model_bytes("host")) == (0, value.nbytes)
    tensor.trans_state(TensorState.COMPUTE)
    assert (device.used(), device.model_bytes("host")) == (value.nbytes, 0)
    assert device.moved == {"host": value.nbytes, "device": value.nbytes}
    assert torch.equal(tensor.payload, value)


def test_the_factory_gives_classes_and_lists_the_names():
    made = [TensorPlacementPolicyFactory.create(name) for name in ("cpu", "cuda", "auto")]
    assert made == [CPUTensorPlacementPolicy, CUDATensorPlacementPolicy, AutoTensorPlacementPolicy]
    with pytest.raises(TypeError, match="cpu, cuda, auto"):
        TensorPlacementPolicyFactory.create("gpu")
    with pytest.raises(TypeError, match="abstract"):
        TensorPlacementPolicy()


def test_cpu_evicts_all_that_is_held_and_cuda_nothing():
    collector = MemStatsCollector(EmulatedDevice(1000))
    tensors = held(collector.device, 3)
    tensors[1].trans_state(TensorState.COMPUTE)
    assert CUDATensorPlacementPolicy(collector).evict_tensors(tensors, cuda_demand=900) == 0
    assert on_host(tensors) == []
    assert CPUTensorPlacementPolicy(collector).evict_tensors(hold_cuda_tensor_list=tensors) == 200
    assert on_host(tensors) == [0, 2]


def test_the_cuda_policy_says_when_there_is_no_device():
    with pytest.raises(RuntimeError, match="no GPU and no emulated one"):
        CUDATensorPlacementPolicy(MemStatsCollector(Device(torch.device("cpu"))))


@pytest.mark.parametrize(("options", "evicted"), [({}, [0, 1, 2]), ({"warmup_non_model_data_ratio": 0.6}, [0])])
def test_auto_evicts_in_the_given_order_toward_the_warm_up_share(options, evicted):
    collector = MemStatsCollector(EmulatedDevice(1000))
    tensors = held(collector.device, 4)
    AutoTensorPlacementPolicy(collector, **options).evict_tensors(tensors, cuda_demand=100)
    assert on_host(tensors) == evicted


def test_auto_fails_only_beyond_the_real_capacity():
    policy = AutoTensorPlacementPolicy(MemStatsCollector(EmulatedDevice(1000)))
    tensors = held(policy.device, 3)
    tensors[0].trans_state(TensorState.COMPUTE)
    with pytest.raises(RuntimeError, match="out of device memory: 901 more bytes are needed and 200 were freed"):
        policy.evict_tensors(tensors, cuda_demand=901)
    policy.evict_tensors(tensors, cuda_demand=900)


@pytest.mark.parametrize(("demand", "evicted"), [(0, []), (1, [4]), (101, [1, 4]), (300, [0, 1, 4])])
def test_auto_evicts_the_farthest_next_use_in_a_cyclic_order(demand, evicted):
    policy = AutoTensorPlacementPolicy(MemStatsCollector(EmulatedDevice(500)))
    tensors = held(policy.device, 5)
    policy.evict_tensors(tensors, demand, warmup=False, compute_list=tensors[:4], compute_idx=1)
    assert on_host(tensors) == evicted


class Scratch(torch.nn.Module):
    def __init__(self, nbytes):
        super().__init__()
        self.nbytes = nbytes

    def forward(self, x):
        torch.zeros(self.nbytes, dtype=torch.uint8)
        return x


def test_the_collector_forecasts_each_period_apart_from_model_data():
    collector = MemStatsCollector(EmulatedDevice(10_000))
    weights = held(collector.device, 5)
    model = torch.nn.Sequential(Scratch(300), Scratch(700))
    with collector.sampling(model):
        model(None)
    forecasts = []
    for _ in range(6):
        collector.sample()
        forecasts.append(collector.next_period_non_model_data_usage("cuda"))
    assert forecasts == [0, 300, 0, 700, 0, 0]
    assert collector.device.model_bytes() == sum(tensor.nbytes for tensor in weights)


def test_a_period_never_seen_is_forecast_as_the_worst_one():
    collector = MemStatsCollector(EmulatedDevice(10_000))
    collector.sample("seen")
    with collector.device.computing():
        Scratch(700)(None)
    collector.sample("new")
    collector.note_model_data()
    assert collector.next_period_non_model_data_usage("cuda") == 700
