"""TRL's trainers load and run models inside their constructors, before a stock Trainer would."""

from __future__ import annotations

from typing import Any

from colo_plugin.hf.planning import samples_in_groups
from colo_plugin.hf.session import launched_processes


def keep_loading_off_the_device(arguments: Any, is_given_a_name: bool) -> None:
    """In one process, TRL would load a model by name, or DPO's reference, straight onto the GPU."""
    loads = is_given_a_name or hasattr(arguments, "precompute_ref_log_probs")
    if loads and launched_processes() == 1 and hasattr(arguments, "model_init_kwargs"):
        arguments.model_init_kwargs = {"device_map": None} | (arguments.model_init_kwargs or {})


def generation_problems(args: Any, splits_model: bool) -> list[str]:
    if splits_model and samples_in_groups(args):
        return [
            "GRPO and RLOO share their completions out among all processes, so they cannot run under tp_degree or "
            "pp_degree. Use zero_stage and placement."
        ]
    return []


class ShardsBeforeScoring:
    """With no reference model, DPO precomputes its scores with the policy. This goes in front of TRL's own class."""

    accelerator: Any
    args: Any
    model: Any

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.args, "precompute_ref_log_probs", False):
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        return super().compute_ref_log_probs(*args, **kwargs)  # type: ignore[misc]
