"""TRL's trainers load and run models inside their constructors, before a stock Trainer would."""

from __future__ import annotations

from typing import Any

from colo_plugin.hf.session import launched_processes


def keep_loading_off_the_device(arguments: Any, is_given_a_name: bool) -> None:
    """In one process, TRL would load a model by name, or DPO's reference, straight onto the GPU."""
    loads = is_given_a_name or hasattr(arguments, "precompute_ref_log_probs")
    if loads and launched_processes() == 1 and hasattr(arguments, "model_init_kwargs"):
        arguments.model_init_kwargs = {"device_map": None} | (arguments.model_init_kwargs or {})


def shard_before_scoring(trainer: Any) -> None:
    """With no reference model, DPO precomputes its scores with the policy."""
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        score = trainer.compute_ref_log_probs

        def shard_and_score(*args: Any, **kwargs: Any) -> Any:
            trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
            return score(*args, **kwargs)

        trainer.compute_ref_log_probs = shard_and_score
