"""Tensor parallelism, pipeline stages, ZeRO and CPU/GPU placement for the Hugging Face Trainer and Accelerate."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from colo_plugin.hf.plugin import ColoPlugin, gather_model, gathered, lazy_loading

__all__ = ["ColoPlugin", "gather_model", "gathered", "lazy_loading"]


def __getattr__(name: str) -> Any:
    # On demand, so that the launcher and the building blocks do not pay for importing transformers.
    if name not in __all__:
        raise AttributeError(f"module 'colo_plugin' has no attribute {name!r}")
    from colo_plugin.hf import plugin

    return getattr(plugin, name)
