import pytest
import torch

from colo_plugin.memory.device import Kind, Place
from colo_plugin.memory.emulated import EmulatedDevice


def chain(device):
    with device.computing():
        weight = device.empty(100, torch.float32, Place.DEVICE, Kind.PARAMETERS).fill_(1)
        (weight * 2).exp()  # the weight and two activations are alive together


def test_the_capacity_counts_activations_to_the_byte():
    chain(device := EmulatedDevice(1200))
    assert (device.take_peak(), device.used()) == (1200, 0)
    with pytest.raises(torch.OutOfMemoryError, match=r"out of device memory.* 1200 bytes.* 1199"):
        chain(EmulatedDevice(1199))


def test_computing_on_a_host_tensor_is_an_error():
    device = EmulatedDevice(1000)
    tensor = device.empty(8, torch.float32, Place.HOST, Kind.PARAMETERS).fill_(1)
    with device.computing():
        with device.on_host():
            tensor.add_(1)
        with pytest.raises(RuntimeError, match="is on the host"):
            torch.ones(4) * tensor[4:]


def test_reading_a_copy_before_waiting_is_an_error():
    device = EmulatedDevice(1000)
    source = device.empty(8, torch.float32, Place.HOST, Kind.PARAMETERS).fill_(3)
    target = device.empty(8, torch.float32, Place.DEVICE, Kind.PARAMETERS)
    wait = device.copy(target, source, Place.DEVICE)
    with device.computing():
        with pytest.raises(RuntimeError, match="nobody waited for"):
            target[4:].sum()
        wait()
        assert target.sum() == 24
