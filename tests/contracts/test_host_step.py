"""What offloading takes for granted about torch's Adam and its storages."""

import copy

import pytest
import torch

from colo_plugin.engine.host_adam import adam_update, is_plain_adam


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_functional_adam_takes_the_optimizers_own_step(kind):
    weights = torch.linspace(-1, 1, 9)
    weights.grad = torch.linspace(2, -1, 9)
    optimizer = kind([weights], lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3, maximize=True, fused=True)
    optimizer.step()
    ours, state = weights.clone(), copy.deepcopy(optimizer.state[weights])
    adam_update(ours, weights.grad, optimizer.param_groups[0], state)()
    optimizer.step()
    torch.testing.assert_close((ours, state), (weights, optimizer.state[weights]), rtol=0, atol=0)


def test_a_schedulers_wrapper_is_told_from_a_scripts():
    optimizer = torch.optim.AdamW([torch.zeros(1)], fused=True)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    assert is_plain_adam(optimizer)
    optimizer.step = lambda: None
    assert not is_plain_adam(optimizer)


def test_a_slice_of_a_storage_shares_its_bytes():
    block = torch.zeros(16, dtype=torch.uint8).untyped_storage()
    assert block[4:12].data_ptr() == block.data_ptr() + 4
