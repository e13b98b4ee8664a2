import torch
from transformers import AutoConfig, AutoModelForCausalLM

from colo_plugin.cli.main import main
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import Settings
from colo_plugin.hf.models.quantization import QLORA, plan_in_four_bits
from colo_plugin.hf.models.structure import describe
from colo_plugin.plan import build_plan
from tests.four_bit import FourBitJob

LLAMA_32B = dict(hidden_size=5120, intermediate_size=27648, num_hidden_layers=64, num_attention_heads=40)


def specs_of(model):
    settings = Settings(tp_degree=2, zero_stage=3)
    return build_plan(describe(model, settings), settings, ParallelDims.of(settings, 4)).specs


def test_a_model_with_no_weights_is_planned_as_the_quantized_one_is_sharded():
    job = FourBitJob(edit=lambda model: model)

    def run():
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.base.name))
        plan_in_four_bits(skeleton, QLORA)
        assert specs_of(skeleton.requires_grad_(False)) == specs_of(job.model().requires_grad_(False))

    job.launch(1, run)


def test_colo_plan_fits_in_4_bits_what_lora_alone_cannot(tmp_path):
    config = AutoConfig.for_model("llama", **LLAMA_32B, num_key_value_heads=8)
    config.save_pretrained(tmp_path / "plain")
    config.quantization_config = QLORA | {"quant_method": "bitsandbytes"}
    config.save_pretrained(tmp_path / "stored")
    flags = f"--device-memory 24GiB --host-memory 24GiB --gradient-checkpointing --output {tmp_path}/colo.yaml".split()
    assert main(["plan", str(tmp_path / "plain"), "--lora", *flags]) == 1
    assert main(["plan", str(tmp_path / "plain"), "--load-in-4bit", *flags]) == 0
    assert main(["plan", str(tmp_path / "stored"), *flags]) == 0
