"""What the planner is told: the work, and the machines."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """One training step's batch, and how it is run."""

    microbatch: int  # rows
    length: int  # tokens a row
    num_microbatches: int  # in one step, over all replicas
    recomputes: bool = False
    autocasts: bool = False
    labelled_share: float = 1.0
    lora_rank: int = 0  # plan for adapters on a frozen model that does not have them yet

    @property
    def num_tokens(self) -> int:
        return self.microbatch * self.length


@dataclass(frozen=True)
class Rates:
    """For each device, a second. They rank layouts; they do not predict seconds."""

    operations: float
    memory: float  # bytes that elementwise work reads and writes
    near: float  # bytes to a device of the same machine
    far: float  # bytes to another machine
    host: float  # bytes to or from the host
    host_memory: float
    latency: float  # seconds for each collective
    overlap: float  # the share of data-parallel and host traffic that hides behind computation


CPU_RATES = Rates(6.5e10, 8e9, 1.5e9, 1e9, 5e9, 8e9, latency=4e-4, overlap=0.0)
PCIE_RATES = Rates(8e13, 8e11, 1.2e10, 3e9, 1.2e10, 2e10, latency=3e-5, overlap=0.7)
NVLINK_RATES = Rates(4e14, 2.5e12, 2e11, 2.5e10, 2.5e10, 2e10, latency=2e-5, overlap=0.7)


def gpu_rates(device_bytes: int) -> Rates:
    """Cards of 64 GiB or more usually come with fast links."""
    return NVLINK_RATES if device_bytes >= 64 * 2**30 else PCIE_RATES


@dataclass(frozen=True)
class Hardware:
    """The job's machines, which are taken to be alike."""

    num_devices: int
    per_machine: int
    device_bytes: int  # usable
    host_bytes: int | None  # of each machine; `None` is unlimited
    rates: Rates
    can_offload: bool = True
