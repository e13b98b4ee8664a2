"""Learns how much memory other than model data each period of a step needs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from colo_plugin.memory.choice import default_device
from colo_plugin.memory.device import Device, Place


class MemStatsCollector:
    """A period runs from one sample to the next.

    Each period's rise is recorded, not its level, so the forecast holds when more activations are alive at its start
    than during the warm-up, as in a pipeline.
    """

    def __init__(self, device: Device | None = None) -> None:
        self.device = device or default_device()
        self.rises: dict[Hashable, int] = {}
        self.peak_non_model = 0  # without the activations that could have left
        self.growth = 1.0  # how much larger this batch may be than any recorded one
        self._period: Hashable = None
        self._count = self._model = self._other = self._rise = self._announced = 0

    def non_model_data(self) -> int:
        return max(self.device.used() - self.device.model_bytes(), 0)

    def sample(self, period: Hashable = None) -> None:
        """End the current period and start the next. Unnamed periods are numbered from the start of the step."""
        self._end_period()
        self._period = self._count if period is None else period
        self._count += 1
        self._other = self.non_model_data()
        self._announced = 0

    def discard_period(self) -> None:
        """The current period is not typical of its kind, so it stays out of the record."""
        self._period = None

    def announce(self, nbytes: int) -> None:
        """This period will take `nbytes` more than now, whatever the record says."""
        self._announced = max(self._announced, self.non_model_data() + nbytes)
        self.peak_non_model = max(self.peak_non_model, self._announced - self.spillable_bytes())

    def note_model_data(self) -> None:
        """Call on both sides of a change in model data, so that it is not taken for other memory."""
        peak = max(self.device.take_peak() - max(self._model, self.device.model_bytes()), 0)
        self._model = self.device.model_bytes()
        if self._period is not None:
            self._rise = max(self._rise, peak - self._other)
            self.peak_non_model = max(self.peak_non_model, peak - self.spillable_bytes())

    def spillable_bytes(self) -> int:
        return self.device.spillable.device_bytes() if self.device.spillable else 0

    @contextmanager
    def spilling(self) -> Iterator[None]:
        """Activations leave the device in here. The rest of the period, and its forecast, start from that much less."""
        self.note_model_data()
        before = self.non_model_data()
        yield
        freed = before - self.non_model_data()
        self._other -= freed
        self._announced -= freed
        self.device.take_peak()

    def _end_period(self) -> None:
        # Only a whole period enters the record, or a new one would be forecast from its own first moment.
        self.note_model_data()
        if self._period is not None:
            self.rises[self._period] = max(self.rises.get(self._period, 0), self._rise)
        self._rise = 0

    def finish_step(self) -> None:
        self._end_period()
        self._period = None
        self._count = 0
        self._announced = 0
        self.growth = 1.0

    @contextmanager
    def sampling(self, model: torch.nn.Module) -> Iterator[None]:
        """Run one step, with a sample at each module's start and end."""
        with ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(lambda *_: self.sample()))
                stack.enter_context(module.register_forward_hook(lambda *_: self.sample()))
            stack.callback(self.finish_step)
            stack.enter_context(self.device.computing())
            yield

    def next_period_non_model_data_usage(self, device_type: str = "cuda") -> int:
        """The peak to expect until the next sample. The host runs no forward pass, so it has none."""
        if device_type in ("cpu", Place.HOST):
            return 0
        rise = self.rises[self._period] if self._period in self.rises else max(self.rises.values(), default=0)
        return max(self._other + int(rise * self.growth), self._announced)
