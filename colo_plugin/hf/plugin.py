"""The public entry points."""

from __future__ import annotations

from typing import TypeVar

import accelerate.accelerator
import transformers.trainer
from torch import nn

from colo_plugin.engine.gathering import gathered
from colo_plugin.hf.bootstrap import entry
from colo_plugin.hf.bootstrap.loading import lazy_loading
from colo_plugin.hf.options import ColoPlugin

__all__ = ["ColoPlugin", "gather_model", "gathered", "lazy_loading"]
Model = TypeVar("Model", bound=nn.Module)

entry.patch(transformers.trainer)
entry.patch(accelerate.accelerator)


def gather_model(model: Model) -> Model:
    """Turn a sharded model back into a plain, whole one on the CPU, in place. Every rank calls it and gets a copy."""
    if release := getattr(model, "_colo_release", None):
        release()
    return model
