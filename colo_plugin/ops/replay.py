"""Calls a compiled graph again without dynamo.

Dynamo's guards and wrappers take the host several times as long as a small graph's launch, and all of a model's layers
call with the same sizes. So a call whose signature is exactly an earlier one's goes straight to the graph chosen then.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

Graph = Callable[..., Sequence[Any]]


def signature_of(args: Sequence[Any]) -> Hashable:
    """All that the guards of a pure function of tensors and constants depend on. The first argument is a tensor."""
    facts = [(type(x), x.dtype, x.device, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args]
    return torch.is_autocast_enabled(args[0].device.type), *facts


class Replay(NamedTuple):
    """How one call's arguments became the graph's, and the graph's outputs its result."""

    graph: Graph
    inputs: Sequence[tuple[int | None, Any]]  # the index of an argument, or else a size
    outputs: list[int | None]
    container: type | None  # of the result, unless it is one tensor

    def __call__(self, args: Sequence[Any]) -> Any:
        values = self.graph(*[size if index is None else args[index] for index, size in self.inputs])
        results = [None if index is None else values[index] for index in self.outputs]
        return results[0] if self.container is None else self.container(results)


class Recorder:
    """A backend for `torch.compile`: inductor, with a note of each run of its graphs."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.inductor = torch._TorchCompileInductorWrapper(None, options, None)
        self._last_run: tuple[Graph, Sequence[Any], Sequence[Any]] | None = None

    def __call__(self, module: torch.fx.GraphModule, example_inputs: list[Any]) -> Graph:
        graph = self.inductor(module, example_inputs)

        def run(*inputs: Any) -> Sequence[Any]:
            outputs = graph(*inputs)
            self._last_run = (graph, inputs, outputs)
            return outputs

        return run

    def take_replay(self, args: Sequence[Any], result: Any) -> Replay | None:
        """Of the call that has just ended. `None` if dynamo did more than hand its tensors on."""
        last_run, self._last_run = self._last_run, None
        if last_run is None:
            return None
        graph, inputs, outputs = last_run
        container = type(result) if type(result) in (list, tuple) else None
        results = result if container else [result]
        arg_indices = {id(x): index for index, x in enumerate(args) if type(x) is torch.Tensor}
        output_indices = {id(x): index for index, x in enumerate(outputs)}
        if any(type(x) is not int and id(x) not in arg_indices for x in inputs):
            return None
        if any(x is not None and id(x) not in output_indices for x in results):
            return None
        sources = [(None, x) if type(x) is int else (arg_indices[id(x)], None) for x in inputs]
        return Replay(graph, sources, [output_indices.get(id(x)) for x in results], container)
