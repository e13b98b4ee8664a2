"""How fast the planner takes a machine to be.

The GPUs' rates are achieved ones, not those of a data sheet. A test keeps them equal to those of the cost model that
gives the simulated benchmarks.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

ATTENTION_SHARE = 0.48  # of the rate of a matrix product


@dataclass(frozen=True)
class Rates:
    """For each device and in bytes a second, unless a field says otherwise."""

    name: str
    operations: float  # a second, in 16 bits
    float32_operations: float
    memory: float  # what elementwise work reads and writes
    near: float  # to a device of the same machine
    far: float  # to another machine
    host: float  # to or from the host
    host_memory: float  # for all the ranks of a machine together
    launch: float = 8e-6  # the host's seconds for each kernel
    latency: float = 30e-6  # seconds for each collective
    is_gpu: bool = True  # it computes while bytes travel

    def of_products(self, itemsize: int) -> float:
        return self.operations if itemsize < 4 else self.float32_operations


CPU = Rates("CPU core", 6.5e10, 6.5e10, 8e9, 1.5e9, 1e9, 5e9, 1.6e10, launch=0.0, latency=4e-4, is_gpu=False)
H100 = Rates("H100", 650e12, 50e12, 2.8e12, near=350e9, far=25e9, host=50e9, host_memory=400e9)
RTX_4090 = Rates("RTX 4090", 150e12, 50e12, 0.9e12, near=12e9, far=1e9, host=25e9, host_memory=60e9)
RTX_4090_X4 = replace(RTX_4090, host_memory=140e9)  # a board for several cards has more memory channels


def gpu_rates(device_bytes: int, per_machine: int) -> Rates:
    """Cards of 64 GiB or more usually come with fast links."""
    if device_bytes >= 64 * 2**30:
        return H100
    return RTX_4090 if per_machine == 1 else RTX_4090_X4
