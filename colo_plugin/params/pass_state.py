"""What a running forward or backward pass shares with the parameters that it uses."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.params.token_group import TokenGroup
from colo_plugin.tensor.layout import TensorLayout
from colo_plugin.tensor.transfer import transfer

WeightGradient = Callable[[], None]  # computes one weight's gradient, and adds it to its buffer


def is_in_autograd() -> bool:
    return torch._C._current_graph_task_id() != -1


@dataclass(frozen=True)
class PassState:
    """What kind of pass is running."""

    num_updates: int = 0
    is_forward: bool = False
    is_backward: bool = False
    is_last_backward: bool = False  # the optimizer's step follows
    is_scheduled: bool = False  # inside a pipeline's schedule, where no collective may span the stages
    has_graph: bool = True  # as the forward began; a layer may turn gradients off
    has_lazy_logits: bool = True
    unhooked: torch.nn.Module | None = None  # the module that began the forward, if no tp rank has a hook after it
    wants_loss_only: bool = False  # in such an evaluation, logits stay lazy
    postponed: list[WeightGradient] | None = None  # the zero-bubble schedule runs these later
    # What other stages' weights read as. With NaN, whatever wrongly depends on them cannot look right.
    filler: float = torch.nan
    on_absent: Callable[[str], None] | None = None  # told the name of each such weight that is used
    is_probing: bool = False  # frozen weights join the graph too, so that it can be inspected
    is_dry: bool = False  # tensor-parallel collectives are skipped, so a crash on one rank strands no other
    splits_tokens: bool = False  # under cp, in a call that runs the layers and not the embedding alone
    keeps_whole_rows: bool = False  # under cp, as generation does
    upcasts: bool = False  # half-precision weights read as float32


class _Cast(NamedTuple):
    source: weakref.ref[torch.Tensor]
    facts: tuple[torch.dtype, int, bool]  # under which the copy stays right
    copy: torch.Tensor


class PassContext:
    """Holds the current `PassState`, which changes for the length of a `using` block only.

    It is an object and not a context variable, since on a GPU autograd runs on a thread of its own.
    """

    def __init__(self, tp: Group, device: torch.device) -> None:
        self.tp = tp
        self.device = device
        self.on_bare_backward: Callable[[], None] = lambda: None
        self.tokens: TokenGroup | None = None  # under cp, once a model is sharded
        self._state = PassState()
        self._overlapped: list[WeightGradient] = []  # to run while the next reduction is in flight
        self._cast: _Cast | None = None
        # Weight gradients go straight to their buffers. This stands in for the weights in autograd's graph.
        with torch.enable_grad():
            self.anchor = torch.zeros((), device=device, requires_grad=True).view(())

    @property
    def state(self) -> PassState:
        return self._state

    @property
    def is_running(self) -> bool:
        """True inside the model's forward, and when a backward pass recomputes part of it."""
        return self._state.is_forward or is_in_autograd()

    @contextmanager
    def using(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self._state, name) for name in changes}
        self._state = replace(self._state, **changes)
        try:
            yield
        finally:
            self._state = replace(self._state, **before)
            self._cast = None

    def cast_input(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`x.to(dtype)`. Consecutive layers with one input, such as q, k and v, share the copy."""
        if x.dtype == dtype or x.is_inference() or not self.is_running:
            self._cast = None
            return x if x.dtype == dtype else x.to(dtype)
        facts = (dtype, x._version, x.requires_grad and torch.is_grad_enabled())
        if self._cast is None or self._cast.source() is not x or self._cast.facts != facts:
            self._cast = _Cast(weakref.ref(x, self._drop_cast), facts, x.to(dtype))
        return self._cast.copy

    def _drop_cast(self, _: object) -> None:
        self._cast = None

    def start_step(self, num_updates: int) -> None:
        self._state = replace(self._state, num_updates=num_updates)

    def note_absent(self, name: str) -> float:
        """The value to use for a weight that another pipeline stage holds."""
        if self._state.on_absent:
            self._state.on_absent(name)
        return self._state.filler

    def redistribute(self, local: torch.Tensor, source: TensorLayout, target: TensorLayout) -> torch.Tensor:
        """Over the tp ranks."""
        if self._state.is_dry:
            return local.new_zeros(target.local_shape(world_rank()))
        return transfer(local, source, target, self.tp)

    def note_backward(self) -> None:
        """Called in backward, before a weight's gradient is added. The script may have begun the pass by itself."""
        if not self._state.is_backward and torch.autograd._is_checkpoint_valid():  # false in `torch.autograd.grad`
            self.on_bare_backward()

    def wants_weight_gradients(self) -> bool:
        """Called in backward: false when `torch.autograd.grad` asks for other gradients only."""
        if torch.is_grad_enabled():
            raise RuntimeError("ColoPlugin cannot take second derivatives. Remove create_graph=True, or the plugin.")
        self.note_backward()
        return torch._C._will_engine_execute_node(self.anchor.grad_fn)  # type: ignore[arg-type]

    def run_soon(self, task: WeightGradient, can_overlap: bool = False) -> None:
        if self._state.postponed is not None:
            self._state.postponed.append(task)
        elif can_overlap:
            self._overlapped.append(task)
        else:
            task()

    def run_overlapped(self) -> None:
        while self._overlapped:
            self._overlapped.pop(0)()
