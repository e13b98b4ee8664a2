"""How long plans take, and the largest Llama-shaped model that the planner expects to fit. No weights, no GPU.

python -m benchmarks.largest_models
"""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import describe
from colo_plugin.memory.cuda import USABLE_SHARE
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.rates import gpu_rates
from colo_plugin.planner.search import estimate_layouts

GIB = 2**30
SHAPES = {  # hidden size, MLP size, layers
    "1B": (2048, 8192, 16),
    "3B": (3072, 8192, 28),
    "8B": (4096, 14336, 32),
    "14B": (5120, 17408, 40),
    "32B": (5120, 27648, 64),
    "70B": (8192, 28672, 80),
    "123B": (12288, 28672, 88),
    "405B": (16384, 53248, 126),
}


def fitting(name, num_devices, device_gib):
    width, inner, depth = SHAPES[name]
    config = LlamaConfig(
        vocab_size=128256, hidden_size=width, intermediate_size=inner, num_hidden_layers=depth,
        num_attention_heads=width // 128, num_key_value_heads=8,
    )  # fmt: skip
    with torch.device("meta"):
        structure = describe(LlamaForCausalLM(config).bfloat16(), Settings())
    usable, rates = int(device_gib * GIB * USABLE_SHARE), gpu_rates(device_gib * GIB, min(num_devices, 8))
    hardware = Hardware(num_devices, min(num_devices, 8), usable, None, rates)
    estimates = estimate_layouts(structure, Settings(), Workload(1, 2048, 8 * num_devices, recomputes=True), hardware)
    return [estimate for estimate in estimates if estimate.fits(hardware)]


def main():
    for name in ("8B", "70B", "405B"):
        for num_devices in (1, 8, 1024):
            start = time.perf_counter()
            fitting(name, num_devices, 80)
            print(f"{name} on {num_devices}: planned in {time.perf_counter() - start:.1f} s")
    print("\n| Devices | With no offload | With offload | Its host memory |\n|---|---|---|---|")
    for num_devices, device_gib in [(1, 24), (1, 80), (8, 24), (8, 80)]:
        found = {name: estimates for name in SHAPES if (estimates := fitting(name, num_devices, device_gib))}
        resident = [name for name, estimates in found.items() if any(not e.settings.offloads for e in estimates)]
        largest = list(found)[-1]
        host = min(estimate.host_bytes for estimate in found[largest]) * num_devices / GIB
        print(f"| {num_devices} x {device_gib} GiB | {(resident or ['none'])[-1]} | {largest} | {host:,.0f} GiB |")


if __name__ == "__main__":
    main()
