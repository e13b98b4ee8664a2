"""How much room generation has for weights that stay gathered from one token to the next."""

from __future__ import annotations

import psutil

from colo_plugin.comm.connections import ranks_per_machine
from colo_plugin.memory.device import Device

# Shares of the memory that was free when generation began, which the weights leave alone.
UNMEASURED_SHARE = 0.5  # until one token has shown what the layers, the head and sampling take
SPARE_SHARE = 0.1  # afterwards, for fragmentation


class Retention:
    """Measures one call of `generate`. The cache grows as it goes, so weights that fitted may later have to go."""

    def __init__(self, device: Device, largest_unit: int, margin: float) -> None:
        self.device = device
        self.largest_unit = largest_unit
        self.margin = margin
        self._free_at_start = max(self._free(), 0)
        self._num_tokens = 0  # that have begun
        self._rise = 0  # the most that other memory has risen between two samples, in this token
        self._last_rise = 0  # the same, in the token before
        self._other = 0
        self.restart()

    def _free(self) -> int:
        free = self.device.capacity - self.device.used()
        if self.device.torch_device.type == "cpu":
            return min(free, psutil.virtual_memory().available // ranks_per_machine())
        return free

    def restart(self) -> None:
        """Measure from here. Call it after weights were dropped, or they would count as other memory."""
        self.device.take_peak()
        self._other = self.device.used() - self.device.model_bytes()

    def _measure(self) -> None:
        self._rise = max(self._rise, self.device.take_peak() - self.device.model_bytes() - self._other)

    def start_token(self) -> None:
        self._measure()
        self._last_rise = self._rise
        self._rise = 0
        self._num_tokens += 1

    def excess(self, demand: int) -> int:
        """How many bytes of weights must go before `demand` more are gathered."""
        self._measure()
        share = SPARE_SHARE if self._num_tokens > 1 else UNMEASURED_SHARE
        expected = self.margin * max(self._rise, self._last_rise) + share * self._free_at_start
        # Joining a gather that only other ranks need takes a buffer too.
        return int(demand + self.largest_unit + expected) - self._free()
