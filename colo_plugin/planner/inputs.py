"""What the planner is told: the work, and the machines."""

from __future__ import annotations

from dataclasses import dataclass

from colo_plugin.planner.rates import Rates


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


@dataclass(frozen=True)
class Hardware:
    """The job's machines, which are taken to be alike."""

    num_devices: int
    per_machine: int
    device_bytes: int  # usable
    host_bytes: int | None  # of each machine; `None` is unlimited
    rates: Rates
    can_offload: bool = True

    def holds(self, on_device: int, on_host: int) -> bool:
        """These bytes of each rank."""
        has_host_room = self.host_bytes is None or on_host * self.per_machine <= self.host_bytes
        return on_device <= self.device_bytes and has_host_room
