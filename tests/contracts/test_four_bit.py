"""What QLoRA relies on in bitsandbytes, peft and transformers."""

import bitsandbytes as bnb
import peft
import torch
from peft.tuners.lora.bnb import Linear4bit as LoraLinear4bit
from transformers import BitsAndBytesConfig
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from colo_plugin.params.four_bit import NESTED_BLOCK_SIZE, TABLE_LENGTH, is_bnb_linear


def test_a_4_bit_layer_is_known_by_its_forward_and_keeps_its_options_on_the_weight():
    layer = bnb.nn.LinearNF4(64, 8, compute_dtype=torch.bfloat16)
    assert is_bnb_linear(layer)
    assert not is_bnb_linear(bnb.nn.Linear8bitLt(64, 8))
    assert {"compute_dtype", "quant_storage", "quant_state", "support_avx512bf16_for_cpu"} <= vars(layer).keys()
    options = {"quant_state", "blocksize", "compress_statistics", "quant_type", "quant_storage", "bnb_quantized"}
    assert vars(layer.weight).keys() == options | {"module"}
    assert layer.weight.to("cpu") is layer.weight  # it is quantized in place
    nested = layer.weight.quant_state.state2
    assert (nested.blocksize, len(nested.code)) == (NESTED_BLOCK_SIZE, TABLE_LENGTH)


def test_peft_knows_a_4_bit_weight_by_the_name_of_its_class():
    model = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    model.weight.__class__ = type("Params4bit", (torch.nn.Parameter,), {})
    peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    assert (model.weight.dtype, model.bias.dtype) == (torch.bfloat16, torch.float32)
    assert LoraLinear4bit.__module__ == "peft.tuners.lora.bnb"


def test_the_quantizer_picks_the_device_only_if_none_is_given():
    quantizer = Bnb4BitHfQuantizer(BitsAndBytesConfig(load_in_4bit=True), pre_quantized=False)
    assert quantizer.update_device_map(None).keys() == {""}
    assert quantizer.update_device_map({"": "meta"}) == {"": "meta"}
