"""Judges the plugin's run by the stock Trainer's."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch

TOLERANCE = 2e-3  # of an update, in float32
NOISE_MARGIN = 4  # in 16 bits, how many times the stock Trainer's own error is allowed
MOST_NOISE = 0.1  # of an update; beyond it, a lost share of a gradient would pass for rounding
_ROUNDING = 1e-6

Weights = dict[str, torch.Tensor]


class Outcome(StrEnum):
    EXACT = "exact"
    REFUSED = "refused"
    NOT_BUILDABLE = "not buildable at a small size"
    FAILED = "failed"  # with an error, or at the time limit
    WRONG = "WRONG"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str
    share: float = 1.0  # of the weights, on the rank that holds the most


@dataclass(frozen=True)
class Trained:
    """What one rank ends with."""

    weights: Weights
    grad_norms: list[float]  # of each step; clipping hides their errors from the weights
    num_held: int  # elements of weights
    num_gathered: int  # tp blocks that failed their probe
    gathering_operations: tuple[str, ...] = ()  # those in the layers that all-gathered whole rows under cp


class Reference:
    """The stock Trainer's result in float32, and how far from it the stock Trainer lands in the checked dtype."""

    def __init__(self, start: Weights, exact: Trained, rounded: Trained) -> None:
        weights = [*exact.weights.values(), *rounded.weights.values()]
        self.exact = exact
        self.updates = {name: _distance(weight, start[name]) for name, weight in exact.weights.items()}
        if not all(weight.isfinite().all() for weight in weights) or not any(self.updates.values()):
            raise ValueError("the stock Trainer learns nothing, or NaNs")
        self.noise = self._errors(rounded)
        self.usual_noise = self._usual_share(self.noise)
        if self.usual_noise > MOST_NOISE:
            raise ValueError(f"in this dtype the stock Trainer is itself {self.usual_noise:.0%} off. Check float32.")

    def judge(self, ranks: list[Trained]) -> Verdict:
        got = ranks[0]
        errors = self._errors(got)
        floor = _ROUNDING * max(self.updates.values())
        worst = 0.0
        for name, update in self.updates.items():
            rounding = _ROUNDING * float(self.exact.weights[name].norm()) + floor
            # A small parameter's own noise may be low by chance.
            noise = max(self.noise[name], self.usual_noise * update)
            if not errors[name] <= TOLERANCE * update + NOISE_MARGIN * noise + rounding:
                return Verdict(Outcome.WRONG, f"{name} is off by {errors[name]:.1e} in an update of {update:.1e}.")
            worst = max(worst, errors[name] / (update + rounding / TOLERANCE))
        for norm, want in zip(got.grad_norms, self.exact.grad_norms, strict=True):
            if not abs(norm - want) <= (TOLERANCE + NOISE_MARGIN * self.usual_noise) * want:
                return Verdict(Outcome.WRONG, f"A gradient norm is {norm:.4g}, where the stock Trainer has {want:.4g}.")

        share = max(rank.num_held for rank in ranks) / sum(weight.numel() for weight in got.weights.values())
        detail = f"Updates agree within {worst:.0e}"
        if self.usual_noise:
            detail = f"Updates are {self._usual_share(errors):.2%} from float32's (stock: {self.usual_noise:.2%})"
        detail += f"; a rank holds {share:.0%} of the weights."
        if got.num_gathered:
            detail += f" {got.num_gathered} blocks run gathered, which is slower."
        if names := sorted({name for rank in ranks for name in rank.gathering_operations}):
            detail += f" Layers run on gathered rows for {', '.join(names)}, which takes more memory and time."
        return Verdict(Outcome.EXACT, detail, share)

    def _errors(self, run: Trained) -> dict[str, float]:
        return {name: _distance(run.weights[name], weight) for name, weight in self.exact.weights.items()}

    def _usual_share(self, errors: dict[str, float]) -> float:
        return statistics.median(errors[name] / update for name, update in self.updates.items() if update)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).norm())
