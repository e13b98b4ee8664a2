"""Installed boot files name this path, so it stays."""

from colo_plugin.hf.bootstrap.launch import patch

__all__ = ["patch"]
