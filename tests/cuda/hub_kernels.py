"""Stand-ins for the kernels that transformers fetches from the Hub for a `from_pretrained` model on a GPU.

They need no network, and serve real GPUs as well as the virtual one.
"""

from collections import Counter

import torch

try:
    import kernels._internals.layer.layer as layers
except ImportError:  # older releases of transformers do not bring this package, and fetch no kernels unasked
    layers = None

calls = Counter()
faults = []  # catching the error does not help: it spoils the CUDA context for good


def use_stand_ins():
    """Each takes every tensor's address, as Triton does, and then runs the layer's own code."""

    def stand_in(repository, original):
        class Layer(torch.nn.Module):
            def forward(self, *args, **kwargs):
                calls[repository.layer_name] += 1
                weights = [getattr(self, name) for name in self._parameters]
                launch(repository.layer_name, [*weights, *args, *kwargs.values()])
                return original.forward(self, *args, **kwargs)

        return Layer

    if layers:
        layers._get_layer_memoize = stand_in


def launch(name, values):
    for value in values:
        is_read = isinstance(value, torch.Tensor) and value.numel()
        if is_read and not (value.contiguous().data_ptr() and value.is_cuda):
            faults.append(f"CUDA error: an illegal memory access: {name} got no device pointer for a tensor")
            raise RuntimeError(faults[-1])
