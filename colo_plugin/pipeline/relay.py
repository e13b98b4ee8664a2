"""One forward pass through all the stages, with the result on every rank: for evaluation and generation."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.pipeline import wire
from colo_plugin.pipeline.executor import Executor, run_part
from colo_plugin.pipeline.stage import Run
from colo_plugin.tensor.deferred import Deferred, realize

_FAILED = ["plain", "failed"]


def relay(executor: Executor, call: Callable[[], Any]) -> Any:
    """If a stage raises, the later ones are skipped and every rank raises."""
    stages, group = executor.stages, executor.group
    previous, following = (group.index - 1) % group.size, (group.index + 1) % group.size
    result = failure = None
    for part in range(group.index, stages.num_parts, group.size):
        form = wire.receive_form(executor.host, previous) if part else ["list", []]
        outgoing: list[torch.Tensor] = []
        if form != _FAILED:
            incoming = [tensor for tensor, _ in wire.allocate(form, stages.scope.device)]
            executor.p2p.start([], [(incoming, previous)]).wait()
            run = Run(part, wire.assemble(form, iter(incoming)), num_passes=1)
            try:
                result = run_part(stages, run, call)
                stages.check_inputs()
                form = wire.describe(run.outgoing, outgoing)
            except CommunicationError:
                raise
            except Exception as error:
                failure, form, outgoing = error, _FAILED, []
        if part < stages.num_parts - 1:
            wire.send_form(executor.host, form, following).wait()
            executor.p2p.start([(outgoing, following)], []).wait()
    with group.failing_together("running its pipeline stage"):
        if failure:
            raise failure
    return _share_output(result, group, stages.scope.device)


def _share_output(output: Any, group: Group, device: torch.device) -> Any:
    """Copy the last stage's output object, of whatever class. Logits that are still a promise stay one."""
    last, tensors, stream = group.size - 1, list[torch.Tensor](), io.BytesIO()

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return None
            tensors.append(value)
            return len(tensors) - 1, tuple(value.shape), value.dtype, isinstance(value, Deferred)

    def fetch(index: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if group.index == last:
            return group.broadcast(realize(tensors[index]).detach().contiguous(), last)
        return group.broadcast(torch.empty(shape, dtype=dtype, device=device), last)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> torch.Tensor:
            index, shape, dtype, is_deferred = key
            get = cache(partial(fetch, index, shape, dtype))
            return Deferred(shape, dtype, device, get) if is_deferred else get()

    Packer(stream).dump(output)
    return Unpacker(io.BytesIO(group.share(stream.getvalue(), "the last stage's output", last))).load()
