"""The pool pins no more than was ever in use, whatever the sizes, and no two tensors share a byte."""

import random

import torch

from colo_plugin.memory.emulated import EmulatedDevice
from colo_plugin.memory.host_pool import ALIGNMENT, HostPool


def test_leases_of_random_sizes_keep_their_values_in_the_least_memory():
    pool, choices = HostPool(EmulatedDevice()), random.Random(0)
    held, most = [], 0
    for _ in range(500):
        if held and choices.random() < 0.5:
            lease, values = held.pop(choices.randrange(len(held)))
            assert all(torch.equal(piece, part) for piece, part in lease.pair_with(values))
        else:
            values = torch.randn(choices.randrange(300)).to(choices.choice([torch.float32, torch.bfloat16]))
            lease = pool.lease(len(values), values.dtype)
            assert sum(piece.copy_(part).numel() for piece, part in lease.pair_with(values)) == len(values)
            held.append((lease, values))
        del lease
        most = max(most, sum(-(-values.nbytes // ALIGNMENT) * ALIGNMENT for _, values in held))
        assert pool.nbytes == most
    held.clear()
    pool.trim(most // 2)
    assert most // 2 <= pool.nbytes < most
    pool.trim(0)
    assert pool.nbytes == 0
