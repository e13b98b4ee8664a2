"""How long plans take, and the largest Llama-shaped model that the planner expects to fit. No weights, no GPU.

python -m benchmarks.largest_models
"""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from colo_plugin.config import Settings
from colo_plugin.hf.models.quantization import QLORA, plan_in_four_bits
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


def fitting(name, num_devices, device_gib, is_qlora=False):
    width, inner, depth = SHAPES[name]
    config = LlamaConfig(
        vocab_size=128256, hidden_size=width, intermediate_size=inner, num_hidden_layers=depth,
        num_attention_heads=width // 128, num_key_value_heads=8,
    )  # fmt: skip
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    if is_qlora:
        plan_in_four_bits(model, QLORA)
    work = Workload(1, 2048, 8 * num_devices, recomputes=True, autocasts=is_qlora, lora_rank=16 * is_qlora)
    usable, rates = int(device_gib * GIB * USABLE_SHARE), gpu_rates(device_gib * GIB, min(num_devices, 8))
    hardware = Hardware(num_devices, min(num_devices, 8), usable, None, rates)
    estimates = estimate_layouts(describe(model, Settings()), Settings(), work, hardware)
    return [estimate for estimate in estimates if estimate.fits(hardware)]


def main():
    for name in ("8B", "70B", "405B"):
        for num_devices in (1, 8, 1024):
            start = time.perf_counter()
            fitting(name, num_devices, 80)
            print(f"{name} on {num_devices}: planned in {time.perf_counter() - start:.1f} s")
    print_largest([(1, 24), (1, 80), (8, 24), (8, 80)], is_qlora=False)
    print("\nQLoRA:")
    print_largest([(1, 24), (2, 24)], is_qlora=True)


def print_largest(machines, is_qlora):
    print("\n| Devices | With no offload | With offload | Its host memory |\n|---|---|---|---|")
    for num_devices, device_gib in machines:
        found = {name: estimates for name in SHAPES if (estimates := fitting(name, num_devices, device_gib, is_qlora))}
        resident = [name for name, estimates in found.items() if any(not e.settings.offloads for e in estimates)]
        largest = list(found)[-1]
        host = min(estimate.host_bytes for estimate in found[largest]) * num_devices / GIB
        print(f"| {num_devices} x {device_gib} GiB | {(resident or ['none'])[-1]} | {largest} | {host:,.0f} GiB |")


if __name__ == "__main__":
    main()
