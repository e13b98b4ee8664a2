"""For tests that use peft."""

import peft
import torch
from torch import nn


def import_peft_fully():
    """Its first adapter imports optional packages for seconds, so a test module makes one before any fork."""
    with torch.device("meta"):
        peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), peft.LoraConfig(target_modules=["0"]))
