"""Picks the implementation of the device interface."""

from __future__ import annotations

import torch

from colo_plugin.memory.cuda import CudaDevice
from colo_plugin.memory.device import Device
from colo_plugin.memory.emulated import EmulatedDevice


def open_device(
    torch_device: torch.device, capacity: int | None = None, emulate: bool = False, offloads: bool = False
) -> Device:
    if torch_device.type == "cuda":
        return CudaDevice(torch_device, capacity, offloads)
    return EmulatedDevice(capacity) if emulate or capacity else Device(torch.device("cpu"))  # tensors have no index


def default_device() -> Device:
    """The current GPU, or else the CPU."""
    return open_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
