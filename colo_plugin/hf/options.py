"""The object that a script passes in `plugins=`. It imports neither transformers nor accelerate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from colo_plugin.config import launch_section, read_settings


class ColoPlugin:
    """Pass `plugins=[ColoPlugin()]` to a `Trainer` or an `Accelerator`. See docs/configuration.md.

    An argument beats the launch file's `colo:` section. With none of `tp_degree`, `pp_degree` and `zero_stage` in
    either, the planner picks the layout. Mistakes are reported all together when the Trainer is made.
    """

    def __init__(
        self,
        *,
        tp_degree: int | None = None,
        pp_degree: int | None = None,
        zero_stage: int | None = None,
        placement: str | None = None,
        schedule: str | None = None,
        device_memory: int | str | None = None,
        sequence_parallel: bool | None = None,
        pp_cuts: Sequence[int] | None = None,
        tp_plan: Mapping[str, str] | None = None,
        zero_shard_degree: int | None = None,
        fused_kernels: bool | None = None,
        cp_degree: int | None = None,
        ep_degree: int | None = None,
        offload_activations: bool | None = None,
        async_save: bool | None = None,
        **unknown: Any,
    ) -> None:
        given = {key: value for key, value in locals().items() if key not in ("self", "unknown") and value is not None}
        self._settings, self._problems = read_settings((launch_section() or {}) | given | unknown)

    def __repr__(self) -> str:
        return f"ColoPlugin({', '.join(f'{key}={value!r}' for key, value in self._settings.as_section().items())})"
