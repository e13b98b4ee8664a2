"""Reads the jobs that a launch file is sized for from its comments, which say for each:

# Sized for MODEL on 8 x GPU, with rows of 4,096 tokens:
#   --per_device_train_batch_size 1 --gradient_accumulation_steps 8 [--gradient_checkpointing] [--lora]
"""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from colo_plugin.recipe import ModelArguments

CONFIGS = Path(__file__).parents[1] / "configs"
MIXTURES: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe",
        vocab_size=151936,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
    ),
}
_SIZE = re.compile(r"^# Sized for (.+) on (\d+) x (H100|RTX 4090), with rows of ([\d,]+) tokens:\n#  (.+)", re.M)


@dataclass(frozen=True)
class Size:
    settings: dict[str, Any]
    model: str
    num_gpus: int
    gpu: str
    length: int
    microbatch: int
    num_microbatches: int
    recomputes: bool
    lora_rank: int


def read_sizes(path: Path) -> list[Size]:
    parser = argparse.ArgumentParser(prog=str(path))
    parser.add_argument("--per_device_train_batch_size", dest="microbatch", type=int, required=True)
    parser.add_argument("--gradient_accumulation_steps", dest="num_microbatches", type=int, default=1)
    parser.add_argument("--gradient_checkpointing", dest="recomputes", action="store_true")
    parser.add_argument("--lora", dest="lora_rank", action="store_const", const=ModelArguments.lora_rank, default=0)
    text = path.read_text()
    settings = yaml.safe_load(text)["colo"]
    sizes = [
        Size(settings, model, int(count), gpu, int(length.replace(",", "")), **vars(parser.parse_args(flags.split())))
        for model, count, gpu, length, flags in _SIZE.findall(text)
    ]
    if not sizes or len(sizes) != text.count("# Sized for"):
        raise ValueError(f"{path} does not give its size in the form that is read here. {__doc__}")
    return sizes
