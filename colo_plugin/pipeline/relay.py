"""One forward pass through all the stages, with the result on every rank: for evaluation and generation."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.pipeline.executor import Executor
from colo_plugin.pipeline.header import Header
from colo_plugin.pipeline.stage import StageRun
from colo_plugin.tensor.deferred import Deferred, realize

_FAILED = "failed"


def relay(executor: Executor, call: Callable[[], Any]) -> Any:
    """If a stage raises, the later ones are skipped and every rank raises."""
    stages, group = executor.stages, executor.group
    result = failure = None
    for virtual_stage in range(group.index, stages.num_virtual_stages, group.size):
        payload: Any = executor.p2p.recv_forward() if virtual_stage else []
        if payload != _FAILED:
            run = StageRun(virtual_stage, payload, num_passes=1)
            try:
                result = stages.call(run, call)
                stages.check_inputs()
                payload = run.outgoing
                Header.of(payload)  # what cannot travel is this stage's failure
            except CommunicationError:
                raise
            except Exception as error:
                failure = error
                payload = _FAILED
        if virtual_stage < stages.num_virtual_stages - 1:
            executor.p2p.send_forward(payload, with_header=True)
    with group.failing_together("running its pipeline stage"):
        if failure:
            raise failure
    return _share_output(result, group, stages.context.device)


def _share_output(output: Any, group: Group, device: torch.device) -> Any:
    """Copy the last stage's output object, of whatever class. Lazy logits stay lazy."""
    last = group.size - 1
    tensors: list[torch.Tensor] = []
    stream = io.BytesIO()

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
    return Unpacker(io.BytesIO(group.broadcast_object(stream.getvalue(), "the last stage's output", last))).load()
