import json

import pytest
import torch

from colo_plugin.memory.device import Kind, Place
from colo_plugin.memory.emulated import EmulatedDevice
from tests.training import Job, train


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


class Wasteful(torch.optim.SGD):
    def step(self):
        parameter = max(self.param_groups[0]["params"], key=torch.numel)
        parameter.new_zeros(2**20)
        super().step()


def wasteful_loss(outputs, labels, num_items_in_batch=None):
    return outputs.logits.new_zeros(2**20).sum() + outputs.logits.mean()


@pytest.mark.parametrize(
    ("options", "placement", "is_counted"),
    [
        (dict(compute_loss_func=wasteful_loss), "cuda", True),
        (dict(optimizer_cls_and_kwargs=(Wasteful, dict(lr=0.1))), "cuda", True),
        (dict(optimizer_cls_and_kwargs=(Wasteful, dict(lr=0.1))), "cpu", False),
    ],
    ids=["loss", "optimizer", "optimizer-on-the-host"],
)
def test_it_counts_what_a_scripts_loss_and_optimizer_allocate_on_it(options, placement, is_counted, tmp_path):
    train(Job(options=options), 1, dict(placement=placement, device_memory="1GiB"), tmp_path)
    (rank,) = json.loads((tmp_path / "colo_memory.json").read_text())["ranks"]
    assert (rank["peak_device_bytes"] > 4 * 2**20) == is_counted
