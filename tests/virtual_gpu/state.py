"""This process's settings, and the tallies that a test reads."""

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .costs import H100, Machine

BLANK_FLOATS = 2**16
BLANK_INTEGERS = 2**22
PLUMBING = (f"{Path(__file__).parent}/", f"{Path(torch.__file__).parent}/", contextlib.__file__, weakref.__file__)


@dataclass
class Run:
    machine: Machine = H100
    gpus: int = 1
    is_dry: bool = False
    is_alone: bool = False
    stands_for: int = 1  # consecutive ranks, of which this process is the first
    counts: Counter = field(default_factory=Counter)  # "kernels", "syncs", "host collectives", "bytes sent" and more
    seconds: Counter = field(default_factory=Counter)  # by the kind of work, whether or not it overlapped
    places: Counter = field(default_factory=Counter)  # the lines that synchronised
    races: Counter = field(default_factory=Counter)


run = Run()


def is_blank(tensor: torch.Tensor) -> bool:
    """In a dry run a large tensor has no values. Token ids, indices and masks usually stay real."""
    return run.is_dry and tensor.numel() >= (BLANK_FLOATS if tensor.is_floating_point() else BLANK_INTEGERS)


def tensors_in(values: Iterable) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


@contextlib.contextmanager
def backstage() -> Iterator[None]:
    """The simulation's own tensor operations are hidden from every mode, subclass, autocast and autograd."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def caller() -> str:
    frame = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(PLUMBING):
        frame = frame.f_back
    if frame is None:
        return "autograd"
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
