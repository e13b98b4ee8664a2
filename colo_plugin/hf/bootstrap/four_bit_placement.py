"""Keeps transformers from putting a whole 4-bit model on each rank's GPU, as it does when given no `device_map`."""

from __future__ import annotations

from typing import Any


def patch(quantizer_bnb_4bit: Any) -> None:
    quantizer = quantizer_bnb_4bit.Bnb4BitHfQuantizer
    update_device_map = quantizer.update_device_map

    def stay_on_the_host(self: Any, device_map: Any) -> Any:
        if device_map is None:
            device_map = {"": "cpu"}
            self.quantization_config.llm_int8_enable_fp32_cpu_offload = False  # it leaves the host's layers unquantized
        return update_device_map(self, device_map)

    quantizer.update_device_map = stay_on_the_host
