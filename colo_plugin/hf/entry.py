"""Installed boot files name this path, so it stays."""

from colo_plugin.hf.bootstrap.entry import patch

__all__ = ["patch"]
