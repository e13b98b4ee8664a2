"""Keeps transformers from putting a whole 4-bit model on each rank's GPU, as it does when given no `device_map`."""

from __future__ import annotations

from typing import Any


def patch(quantizer_bnb_4bit: Any) -> None:
    quantizer = quantizer_bnb_4bit.Bnb4BitHfQuantizer
    update_device_map = quantizer.update_device_map

    def stay_on_the_host(self: Any, device_map: Any) -> Any:
        return update_device_map(self, {"": "cpu"} if device_map is None else device_map)

    quantizer.update_device_map = stay_on_the_host
