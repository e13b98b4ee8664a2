"""TRL's trainers that learn from their own samples: GRPO, RLOO and distillation. To them a replica is one process."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import accelerate.utils
import torch
from accelerate.utils import recursively_apply

from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Settings, refuse
from colo_plugin.hf import generation_batch
from colo_plugin.hf.planning import samples_in_groups
from colo_plugin.params.patches import Patches

_VLLM_MODULE = "trl.generation.vllm_generation"


def problems(trainer: Any, settings: Settings) -> Iterator[str]:
    args, name = trainer.args, type(trainer).__name__
    is_known = isinstance(trainer, SamplesByReplica)
    if settings.splits_model and samples_in_groups(args) and not is_known:
        yield (
            f"{name} samples in groups, and is not built on TRL's GRPO and RLOO trainers, so it would count each rank "
            "of tp_degree, pp_degree or cp_degree as a process with completions of its own. Use zero_stage and "
            "placement."
        )
    if settings.splits_model and samples_in_groups(args) and is_known:
        yield from generation_batch.problems(args)
    if settings.pp > 1 and is_known:
        yield (
            f"{name} cannot run under pp_degree: GRPO, RLOO and distillation generate inside a training step, where "
            "a pipeline's stages are at different microbatches. Use tp_degree, zero_stage or placement."
        )
    if settings.splits_model and getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "colocate":
        yield (
            "vllm_mode='colocate' gives each rank an engine and prompts of its own, but under tp_degree, pp_degree "
            "or cp_degree several ranks share their prompts. Use vllm_mode='server', or zero_stage."
        )
    is_sharded = settings.splits_model or settings.ep > 1 or settings.zero == 3 or settings.offloads
    if is_sharded and getattr(args, "use_transformers_continuous_batching", False):
        yield (
            "use_transformers_continuous_batching runs the model on a thread of its own, where the ranks cannot stay "
            "in step. Remove it, or keep the weights whole and on the device, with zero_stage=2 or less."
        )


class SamplesByReplica:
    """Goes in front of TRL's class, whose modules call accelerate's `gather` and `gather_object` over all ranks."""

    accelerator: Any
    args: Any
    model: Any
    _colo_memory: Any

    def get_train_dataloader(self) -> Any:
        """Only now is the planner's layout known, and another Trainer may have had these arguments since."""
        session = self.accelerator.colo
        session.ensure_mesh()
        generation_batch.fit(self.args, session.settings.splits_model)
        refuse(list(problems(self, session.settings)))
        return super().get_train_dataloader()  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._colo_sampling():
            return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._colo_sampling():
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer counts a batch's tokens from the loader's rows, which here are still prompts."""
        inputs = super()._prepare_inputs(*args, **kwargs)  # type: ignore[misc]
        if self.model.training and isinstance(inputs, dict):
            parts = (inputs[key] for key in ("prompt_ids", "completion_ids") if key in inputs)
            self._colo_memory.num_tokens += sum(part.numel() for part in parts)
        return inputs

    @contextmanager
    def _colo_sampling(self) -> Iterator[None]:
        engine = self.accelerator.colo.ensure_engine()
        by_replica = {
            "gather": partial(_gather, self.accelerator, engine.mesh),
            "gather_object": partial(_gather_object, engine.mesh),
        }
        # A subclass that overrides one of TRL's methods imports the same functions into its own module.
        names = [kind.__module__ for kind in type(self).__mro__ if not kind.__module__.startswith("transformers.")]
        modules = filter(None, map(sys.modules.get, {*names, _VLLM_MODULE})) if engine.mesh.replica.size > 1 else ()
        with Patches() as patches:
            patches.set(engine.store, "retains_weights", getattr(self.args, "ds3_gather_for_generation", True))
            for module in modules:
                for name, function in by_replica.items():
                    if vars(module).get(name) is getattr(accelerate.utils, name):
                        patches.set(module, name, function)
            yield


def _gather(accelerator: Any, mesh: ParallelMesh, data: Any) -> Any:
    """A replica's first rank speaks for it. A judge or a timeout may give its other ranks other rewards."""

    def of_first_rank(tensor: torch.Tensor) -> torch.Tensor:
        return mesh.replica.broadcast_object(tensor.detach().cpu(), "the rewards").to(tensor.device)

    return accelerator.gather(recursively_apply(of_first_rank, data, error_on_other_type=True))


def _gather_object(mesh: ParallelMesh, items: Any) -> list[Any]:
    of_first_rank = mesh.replica.broadcast_object(items, "the replica's objects")
    return [item for each in mesh.batch.all_gather_object(of_first_rank, "the objects to gather") for item in each]
