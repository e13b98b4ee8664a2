import math

import pytest
import torch

from colo_plugin.tensor.reductions import HOST_NORM_BLOCK, host_norm


def test_the_hosts_norm_of_a_large_tensor_loses_nothing():
    assert host_norm([torch.full((2**26 + 3,), 0.1)], 2.0).item() == pytest.approx(0.1 * 2**13, rel=1e-4)


@pytest.mark.parametrize("order", [1.0, 2.0, 3.0, math.inf])
def test_the_hosts_norm_is_that_of_all_the_elements(order):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(), (5,), (HOST_NORM_BLOCK,), (3, HOST_NORM_BLOCK - 7)]]
    want = torch.linalg.vector_norm(torch.cat([tensor.flatten() for tensor in tensors]).double(), order)
    assert host_norm(tensors, order).item() == pytest.approx(want.item(), rel=1e-5)
