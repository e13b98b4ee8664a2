"""Installed boot files name this path, so it stays."""

from colo_plugin.hf.bootstrap.loading import lazy_loading, patch

__all__ = ["lazy_loading", "patch"]
