"""What the script's parameters rely on in torch, beyond its documented interface."""

import inspect

import pytest
import torch
from torch import nn

from colo_plugin.params.public import HOOK_DICTS, exchange


def test_two_tensors_can_trade_places_with_their_hooks():
    left, right, seen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(3)), []
    left.register_hook(seen.append)
    left.register_post_accumulate_grad_hook(seen.append)
    exchange(left, right)
    left.sum().backward()
    assert left.shape == (3,) and not seen
    right.sum().backward()
    assert len(seen) == 2


@pytest.mark.parametrize("name", HOOK_DICTS)
def test_autograd_calls_the_hooks_of_a_dict_that_is_assigned(name):
    parameter, seen = nn.Parameter(torch.ones(2)), []
    setattr(parameter, name, {0: seen.append})
    parameter.sum().backward()
    assert len(seen) == 1


def test_autograd_grad_hands_a_subclass_its_outputs_and_inputs_by_position():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func, len(args), set(kwargs)

    func, num_args, options = torch.autograd.grad(torch.ones(()), [torch.ones(1).as_subclass(Spy)])
    assert (func, num_args) == (torch.autograd.grad, 2)
    assert options <= set(inspect.signature(torch.autograd.grad).parameters)


def test_a_view_names_its_base_and_a_detached_tensor_shares_its_version():
    base = torch.zeros(())
    assert base.view(())._base is base
    alias = torch.Tensor._make_subclass(nn.Parameter, base.detach(), False)
    base.add_(1)
    assert alias._version == 1


def test_an_optimizer_looks_up_its_step_hooks_at_each_step():
    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer._optimizer_step_pre_hooks = {0: lambda *args: seen.append(args)}
    optimizer._optimizer_step_post_hooks = {1: lambda *args: seen.append(args)}
    optimizer.step()
    assert seen == [(optimizer, (optimizer,), {})] * 2
