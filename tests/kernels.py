"""Tells which fused kernels ran, and what was compiled."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

_NODES = {"_NormBackward": "norm", "_RotateBackward": "RoPE", "_GatedBackward": "gate", "_CrossEntropyBackward": "loss"}
ALL_KERNELS = set(_NODES.values())


def kernels_in(loss):
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return Counter(_NODES[node.name()] for node in seen if node.name() in _NODES)


def with_varied_norms(model):
    """Weights of one or zero would hide a mix-up."""
    for weight in model.parameters():
        if weight.dim() == 1 or not weight.any():
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@contextmanager
def count_graphs(most=None):
    """Dynamo's graphs run as they are, since inductor takes seconds for each. After `most`, the compiler fails."""
    graphs = []

    def compile_graph(wrapper, graph, inputs, **options):
        if len(graphs) == most:
            raise OSError("no compiler")
        graphs.append(graph)
        return graph.forward

    with mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", compile_graph):
        yield graphs
