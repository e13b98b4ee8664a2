"""The private names and unstated behaviour that context parallelism relies on."""

import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from trl.trainer import utils as trl_utils

from colo_plugin.hf.models import attention, trl_head
from tests.training import DECODER


def test_only_the_forward_of_an_autograd_function_turns_off_forward_mode_gradients():
    seen = []

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(torch._C._is_fwd_grad_enabled())
            return x + 1

    with torch.no_grad():
        assert torch._C._is_fwd_grad_enabled()
    Look.apply(torch.ones(1))
    assert seen == [False]


def test_a_local_mask_function_hides_the_global_one(monkeypatch):
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda **given: given)
    config = AutoConfig.for_model("llama", attn_implementation="sdpa")
    given = masking_utils.create_causal_mask(config, torch.empty(2, 5, 8), None, None)
    assert (given["batch_size"], given["q_length"], given["kv_length"]) == (2, 5, 5)


def test_the_librarys_window_and_packing_are_known_to_keep_runs_of_keys():
    packed = masking_utils.packed_sequence_mask_function(torch.zeros(1, 4))
    function = masking_utils.and_masks(masking_utils.sliding_window_causal_mask_function(2), packed)
    parts = list(attention._parts_of(function))
    assert len(parts) == 5
    assert all(map(attention._keeps_runs, parts))
    assert not attention._keeps_runs(masking_utils.or_masks(function, packed))


def test_each_layer_has_its_own_checkpoint_function():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=8, **DECODER))
    model.gradient_checkpointing_enable()
    assert all(callable(vars(layer)["_gradient_checkpointing_func"]) for layer in model.model.layers)


def test_trl_scores_tokens_with_a_function_of_the_hidden_states_weight_and_bias():
    function = getattr(trl_utils, trl_head._FUNCTION)
    assert trl_head._FUNCTION in inspect.getsource(trl_utils.add_fused_lm_head)
    _, hidden, weight, bias, *_ = inspect.signature(function.forward).parameters
    assert ("hidden" in hidden, weight, bias) == (True, "weight", "bias")
