"""What offloading and tiles assume of torch's checkpoint."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_hooks_around_a_checkpoint_see_its_inputs_alone_and_its_node_tells_its_kind(is_reentrant):
    x, packed, nodes = torch.ones(3, requires_grad=True), [], []

    def pack(tensor):
        packed.append(tensor.numel())
        return tensor.detach()

    def function(x):
        nodes.append(torch._C._current_autograd_node())
        return x.repeat(2).sin()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert torch._C._autograd._top_saved_tensors_default_hooks(True)[0] is pack
        y = checkpoint(function, x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert list(filter(None, packed)) == [3]
    assert isinstance(nodes[1], CheckpointFunction._backward_cls) == is_reentrant
