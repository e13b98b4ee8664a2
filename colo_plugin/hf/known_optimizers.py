"""The optimizers that the planner may split weights under. It plans before any other could be tried."""

from __future__ import annotations

from typing import Any

import torch
from transformers.optimization import Adafactor

from colo_plugin.engine.bnb_optimizers import is_shipped_by_bnb
from colo_plugin.engine.elementwise import KNOWN_ELEMENTWISE
from colo_plugin.engine.muon import MuonWithAdamW

_CLASSES = (*KNOWN_ELEMENTWISE, torch.optim.Adafactor, torch.optim.Muon, Adafactor, MuonWithAdamW)
_NAMES = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "adafactor", "adamw_8bit", "adamw_bnb_8bit")
_FAMILIES = ("rmsprop", "paged_", "lion_", "ademamix", "schedule_free_")


def is_known_to_shard(trainer: Any) -> bool:
    custom = trainer.optimizer or (trainer.optimizer_cls_and_kwargs or [None])[0]
    if custom is None:
        return trainer.args.optim in _NAMES or trainer.args.optim.startswith(_FAMILIES)
    kind = custom if isinstance(custom, type) else type(custom)
    return kind in _CLASSES or is_shipped_by_bnb(kind)
