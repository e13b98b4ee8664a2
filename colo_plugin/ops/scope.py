"""State that a running forward or backward pass shares with the weights it uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from colo_plugin.comm.group import Group

Work = Callable[[], None]


class Scope:
    def __init__(self, tp: Group, device: torch.device) -> None:
        self.tp, self.device = tp, device
        self.is_in_forward = False
        self.num_updates = 0
        self.defers_logits = True
        self.has_graph = True  # as the forward began; a layer may turn gradients off
        self.is_probing = False  # frozen weights join the graph too, so that it can be inspected
        self.is_dry = False  # tensor-parallel collectives are skipped, so a crash on one rank strands no other
        self.on_absent: Callable[[str], None] = lambda name: None
        # What other stages' weights read as. With NaN, whatever wrongly depends on them cannot look right.
        self.filler = torch.nan
        self.postponed: list[Work] | None = None  # weight gradients that a schedule will run later
        self.overlapped: list[Work] = []  # weight gradients to run while the next reduction is in flight
        # Weight gradients go straight to their buffers. This stands in for the weights in autograd's graph.
        with torch.enable_grad():
            self.anchor = torch.zeros((), device=device, requires_grad=True).view(())

    @property
    def is_running(self) -> bool:
        """True inside the model's forward, and when a backward pass recomputes part of it."""
        return self.is_in_forward or torch._C._current_graph_task_id() != -1

    def wants_weight_gradients(self) -> bool:
        """Called in backward: false when `torch.autograd.grad` asks for other gradients only."""
        if torch.is_grad_enabled():
            raise RuntimeError("ColoPlugin cannot take second derivatives. Remove create_graph=True, or the plugin.")
        return torch._C._will_engine_execute_node(self.anchor.grad_fn)  # type: ignore[arg-type]

    def run_soon(self, work: Work, can_overlap: bool = False) -> None:
        if self.postponed is not None:
            self.postponed.append(work)
        elif can_overlap:
            self.overlapped.append(work)
        else:
            work()

    def run_overlapped(self) -> None:
        while self.overlapped:
            self.overlapped.pop(0)()

    @contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        old = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(old)
