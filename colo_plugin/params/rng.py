"""Random streams for dropout, apart from the script's own, which orders the data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class RngFork:
    """Swaps the default generators' state for a seeded one, and back."""

    def __init__(self, device: torch.device) -> None:
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index or 0])
        self.saved: list[torch.Tensor] = []

    def start(self, *key: int) -> None:
        self.end()
        self.saved = [generator.get_state() for generator in self.generators]
        for generator in self.generators:
            generator.manual_seed(hash(key) % 2**63)

    @contextmanager
    def seeded(self, *key: int) -> Iterator[None]:
        self.start(*key)
        try:
            yield
        finally:
            self.end()

    def branch(self, index: int) -> None:
        """Start a stream for this rank alone. It derives from the current one, so recomputation replays it."""
        self.end()
        self.start(int(torch.randint(2**62, (), device="cpu")), index)

    def end(self) -> None:
        for generator, state in zip(self.generators, self.saved, strict=False):
            generator.set_state(state)
        self.saved = []
