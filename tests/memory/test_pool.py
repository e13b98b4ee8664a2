import torch

from colo_plugin.memory.device import Device, Kind, Place


def test_a_borrowed_buffer_is_reused_only_after_its_last_view_dies():
    device = Device(torch.device("cpu"))

    def borrow():
        return device.borrow(2**17, torch.float32, Place.DEVICE, Kind.PARAMETERS)

    view = borrow().fill_(7)[:4].data
    other = borrow().fill_(8)
    assert view.tolist() == [7] * 4 and device.model_bytes() == 2 * other.nbytes
    del view
    assert device.model_bytes() == other.nbytes
    assert borrow()[0] == 7
