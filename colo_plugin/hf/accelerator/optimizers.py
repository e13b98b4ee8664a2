"""An optimizer whose model has moved on: it follows the model when it is prepared again, and cannot step before."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from colo_plugin.config import refuse
from colo_plugin.hf.accelerator.stepping import ColoOptimizer
from colo_plugin.hf.session import Session

MOVED_ON = (
    "Since its optimizer was prepared, the model was gathered or restructured, taken over by another Trainer or "
    "Accelerator, or dropped by free_memory(). Call train() anew, or pass both to accelerator.prepare again."
)


def is_stale(optimizer: ColoOptimizer) -> bool:
    """Whether its model has been gathered since it was prepared."""
    bindings = optimizer.sharded.state.bindings
    find = optimizer.sharded.gradients.find
    return any(find(parameter) is not binding.slice.param for parameter, binding in bindings.items())


def check_steps(optimizer: ColoOptimizer, session: Session) -> None:
    """The session that prepared it last is the one that counts."""
    raw = optimizer.optimizer
    if "_colo_check" in vars(raw):
        raw._colo_check.remove()
    raw._colo_check = raw.register_step_pre_hook(_StepCheck(optimizer, session))
    for name in ("train", "eval"):
        if callable(getattr(type(raw), name, None)):
            setattr(raw, name, partial(_switch_mode, weakref.ref(raw), weakref.ref(optimizer), name))


def _switch_mode(
    raw: weakref.ref[Any], prepared: weakref.ref[ColoOptimizer], name: str, *args: Any, **kwargs: Any
) -> Any:
    """A schedule-free optimizer's `train` or `eval`, on the script's own object or through the prepared one."""
    method = partial(getattr(type(raw()), name), raw(), *args, **kwargs)
    optimizer = prepared()
    return method() if optimizer is None or is_stale(optimizer) else optimizer.sharded.switch_mode(method)


class _StepCheck:
    """A hook that stops a step which would train something else than stock's. It keeps nothing alive."""

    def __init__(self, optimizer: ColoOptimizer, session: Session) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.session = weakref.ref(session)

    def __call__(self, *_: Any) -> None:
        optimizer, session = self.optimizer(), self.session()
        if optimizer is None or session is None:
            return
        engine = optimizer.sharded.engine
        if is_stale(optimizer) or session.engine not in (None, engine):
            refuse([MOVED_ON])
        if session.unsynced and engine.mesh.batch.size > 1:
            trained = (root for root, model in session.models.items() if optimizer.sharded.members & {*model.params})
            if not session.unsynced.isdisjoint(map(id, trained)):
                refuse([
                    "An optimizer step inside no_sync, as under LocalSGD, would update each replica by its own "
                    "gradient, and the plugin keeps the replicas equal. Step outside no_sync."
                ])  # fmt: skip
