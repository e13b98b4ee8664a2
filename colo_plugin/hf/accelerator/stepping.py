"""The optimizer and scheduler that `accelerator.prepare` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from colo_plugin.engine.engine import Engine
from colo_plugin.engine.guards import zero_grad
from colo_plugin.engine.optimizer import ShardedOptimizer


class ColoOptimizer(AcceleratedOptimizer):
    """Steps a `ShardedOptimizer` when accelerate says that a step is due."""

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, device_placement=False, scaler=None)
        self.sharded = ShardedOptimizer(optimizer, engine)
        self.was_skipped = False

    @property
    def step_was_skipped(self) -> bool:
        return self.was_skipped

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        if closure is not None and self.sharded.may_repeat_closure:
            return self.sharded.step_with_closure(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        self.was_skipped = not self.sharded.step()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            parameters = (parameter for group in self.param_groups for parameter in group["params"])
            zero_grad(self.sharded.engine, parameters, set_to_none is not False)


class ColoScheduler(AcceleratedScheduler):
    """Accelerate advances a schedule once for each process that takes its own batch. Here, that is each replica."""

    def __init__(self, stock: AcceleratedScheduler, num_replicas: int) -> None:
        super().__init__(stock.scheduler, stock.optimizers, stock.step_with_optimizer, split_batches=True)
        self.num_repeats = 1 if stock.split_batches or not stock.step_with_optimizer else num_replicas

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self.num_repeats if self.gradient_state.sync_gradients else 1):
            if getattr(self.scheduler, "last_epoch", 0) < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
