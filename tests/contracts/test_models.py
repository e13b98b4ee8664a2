"""Private names of torch, transformers and peft that hooks under tp and LoRA on experts rely on."""

from contextlib import nullcontext

import peft
import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from transformers.utils import output_capturing

from colo_plugin.hf.models.weight_adapters import find_wrappers
from colo_plugin.tensor_parallel.hooks import is_watched
from tests.ranks import on_ranks

KINDS = ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_module_hook_is_found(kind):
    def run():  # a global backward hook leaves a flag behind
        module = nn.Linear(2, 2)
        for register in (getattr(module, f"register_{kind}"), getattr(torch_module, f"register_module_{kind}")):
            with register(lambda *_: None):
                assert is_watched([module])
            assert not is_watched([module])

    on_ranks(1, run)


def test_the_libraries_own_hooks_do_not_count():
    module = prune.identity(nn.Linear(2, 2), "weight")
    output_capturing.install_output_capuring_hook(module, "attentions", 1)
    assert module._forward_hooks
    assert not is_watched([module])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_runs_under_a_node_that_is_numbered_within_its_forward_pass(use_reentrant):
    def run():
        numbers = []

        def layer(x):
            if node := torch._C._current_autograd_node():
                numbers.append(node._sequence_nr())
            return x.sin()

        start = torch._C._autograd._get_sequence_nr()
        output = checkpoint(layer, torch.ones(2, requires_grad=True), use_reentrant=use_reentrant)
        stop = torch._C._autograd._get_sequence_nr()
        output.sum().backward()
        assert [start <= number < stop for number in numbers] == [True]

    on_ranks(1, run)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(3, 4, 5))

    def forward(self, x):
        return self.stack * x


def test_peft_adds_the_product_of_its_factors_and_only_inside_activate_lora():
    @torch.no_grad()
    def run():
        model = nn.Sequential(experts := Experts())
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["0.stack"], init_lora_weights=False)
        peft.get_peft_model(model, config)
        (wrapper,) = find_wrappers(model)[experts]
        left, right, scale = wrapper.get_delta_factors("default")
        torch.testing.assert_close(model(1), experts.stack + scale * left @ right)
        seen = []
        wrapper._activate_lora = lambda adapters: nullcontext(seen.append(adapters))
        torch.testing.assert_close(model(1), experts.stack)
        assert seen == [["default"]]

    on_ranks(1, run)
