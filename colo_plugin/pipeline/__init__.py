"""Pipeline stages. `P2P` is public; the schedules and their executor are the plugin's own."""

from colo_plugin.pipeline.p2p import P2P

__all__ = ["P2P"]
