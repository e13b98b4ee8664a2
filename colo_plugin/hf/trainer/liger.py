"""`use_liger_kernel=True` asks for what the plugin's own kernels do. Liger's loss would read the sharded head whole."""

from __future__ import annotations

import logging
from typing import Any

logger = logging.getLogger("colo_plugin")


def stand_in(args: Any) -> None:
    """The flag is cleared, so that no Trainer imports Liger or passes the model its `skip_logits`."""
    if not args.use_liger_kernel:
        return
    args.use_liger_kernel = False
    if args.distributed_state is None or args.distributed_state.is_main_process:
        logger.warning(
            "[colo] use_liger_kernel=True: the plugin's fused kernels stand in for Liger's, which are not loaded. "
            "The setting fused_kernels controls them, and is on by default on a GPU."
        )
