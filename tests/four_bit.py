"""Jobs that train adapters on a 4-bit base, which they load from a folder as users do."""

import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import peft
import torch
import transformers
from transformers import BitsAndBytesConfig

from colo_plugin import lazy_loading
from tests.ranks import on_ranks
from tests.training import DECODER, Job

NF4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
# Three heads of 32 and an MLP of 192: tp=2 cuts the MLP inside a block, and a row of o_proj is a block and a half.
UNEVEN = DECODER | dict(
    hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=3, num_key_value_heads=1,
    head_dim=32, attention_bias=True,
)  # fmt: skip


def qlora(**options):
    def add_adapters(model):
        defaults = dict(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))

    return add_adapters


@dataclass
class FourBitJob(Job):
    family: str = "qwen3"
    config: dict = field(default_factory=lambda: UNEVEN)
    edit: object = field(default_factory=qlora)
    quantization: dict = field(default_factory=lambda: NF4)
    dtype: torch.dtype = torch.float32
    is_stored: bool = False  # in 4 bits
    is_lazy: bool = True  # with the plugin

    @cached_property
    def base(self):
        def save(folder):
            Job(self.family, self.config, self.auto_class).model().save_pretrained(folder)
            if self.is_stored:
                self.load(folder, quantizes=True).save_pretrained(folder)

        folder = tempfile.TemporaryDirectory()
        on_ranks(1, save, folder.name)
        return folder

    def launch(self, num_ranks, function, *args):
        assert self.base  # made before the ranks start
        return super().launch(num_ranks, function, *args)

    def load(self, folder, quantizes):
        config = BitsAndBytesConfig(**{"load_in_4bit": True} | self.quantization)
        options = {"quantization_config": config} if quantizes else {}
        return getattr(transformers, self.auto_class).from_pretrained(folder, dtype=self.dtype, **options)

    def model(self):
        model = self.load(self.base.name, quantizes=not self.is_stored)
        torch.manual_seed(0)
        return self.edit(model)

    def make_trainer(self, folder, num_ranks=1, plugin=None):
        with lazy_loading() if plugin is not None and self.is_lazy else nullcontext():
            return super().make_trainer(folder, num_ranks, plugin)
