"""Dynamic loss scaling for fp16. torch's own scaler decides by one rank's gradients, so ranks would disagree."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class LossScale:
    """`GradScaler`'s rule. All ranks update it with the same verdict, so it is equal on all."""

    scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    good_steps: int = 0

    @classmethod
    def from_torch(cls, state: dict[str, float]) -> LossScale:
        """From a `GradScaler.state_dict()`."""
        counts = int(state["growth_interval"]), int(state["_growth_tracker"])
        return cls(state["scale"], state["growth_factor"], state["backoff_factor"], *counts)

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale *= self.backoff_factor
        elif self.good_steps == self.growth_interval:
            self.scale = self.scale * self.growth_factor
            self.good_steps = 0
