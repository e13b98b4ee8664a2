"""To a script, each model replica is one process: in counts, data loaders and collectives."""

from __future__ import annotations

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import PartialState
from accelerate.utils import recursively_apply
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from colo_plugin.comm.dims import BATCH, ParallelDims
from colo_plugin.config import Settings, refuse
from colo_plugin.hf.accelerator import batches, streams
from colo_plugin.hf.accelerator.data_check import check_loader
from colo_plugin.hf.accelerator.sharded_streams import ShardedStream, can_shard
from colo_plugin.hf.planning import LoopDriver
from colo_plugin.hf.session import Session
from colo_plugin.tensor import ColoTensor


class ReplicasAsProcesses(Accelerator):
    """The part of the Accelerator's mixin that counts processes."""

    _colo_is_mixin = True
    colo: Session
    colo_prepares_training = False  # under a Trainer, whose evaluation must see each row of a stream just once

    def _colo_dims(self) -> ParallelDims:
        settings = self.colo.settings if hasattr(self, "colo") else Settings()
        return ParallelDims.of(settings, PartialState().num_processes)

    @property
    def num_processes(self) -> int:
        return self._colo_dims().dp

    @property
    def process_index(self) -> int:
        return self._colo_dims().index(PartialState().process_index, *BATCH)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        mesh, config = self.colo.ensure_mesh(), self.dataloader_config  # type: ignore[has-type]
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return batches.share_batches(super().prepare_data_loader(data_loader, *args, **kwargs), mesh.replica)
        source = data_loader
        is_loop = isinstance(self.colo.driver, LoopDriver)
        if can_shard(source) and (is_loop or self.colo_prepares_training):
            sharded = functools.partial(ShardedStream, is_endless=not is_loop)
            data_loader = streams.loader_for_replicas(source, mesh.batch, config.split_batches, sharded)
        elif isinstance(source.dataset, IterableDataset) and mesh.batch.size > 1:
            data_loader = streams.loader_for_replicas(source, mesh.batch, config.split_batches, streams.dealt)
        if not config.even_batches and mesh.batch.size > 1:
            refuse(["even_batches=False would leave some ranks waiting for a step that others skip. Remove it."])
        self.dataloader_config = replace(config, dispatch_batches=False)  # dispatching sends to the whole world
        try:
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        finally:
            self.dataloader_config = config
        prepared.colo_source = source
        if is_loop:  # a Trainer checks the loaders that it runs, prepared or not
            check_loader(prepared, mesh, {"gradient_accumulation_steps": self.gradient_accumulation_steps})
            batches.share_random_state(mesh.replica, self.device)
        return batches.share_batches(prepared, mesh.replica)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return batches.share_batches(
            super().skip_first_batches(dataloader, num_batches), self.colo.ensure_mesh().replica
        )

    def _colo_replicas(self) -> Any:
        if self.colo.models:
            self.colo.ensure_engine().store.finish_forward()  # a replica that reads its logits may still need a weight
        return self.colo.ensure_mesh().batch

    def gather(self, tensor: Any) -> Any:
        return batches.gather_rows(tensor, self._colo_replicas())

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        state = self.gradient_state
        # The last round may end in repeats. A stream's are known to each replica, and others' to accelerate.
        num_own_rows = num_rows = None
        if state.end_of_dataloader and isinstance(state.active_dataloader.dataset, IterableDataset):
            num_own_rows = streams.rows_that_count(state.active_dataloader)
        elif state.end_of_dataloader and state.remainder > 0:
            num_rows = state.remainder
        values = (
            input_data.values() if hasattr(input_data, "values") and not torch.is_tensor(input_data) else [input_data]
        )
        if not use_gather_object and all(map(torch.is_tensor, tree_leaves(list(values)))):
            own = recursively_apply(lambda rows: torch.atleast_1d(rows)[:num_own_rows], input_data)
            return recursively_apply(lambda rows: rows[:num_rows], self.gather(own))
        replicas = self._colo_replicas().all_gather_object((input_data, num_own_rows), "the objects to gather")
        if len(replicas) == 1:
            return input_data
        return [row for rows, count in replicas for row in list(rows)[:count]][:num_rows]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def combine(value: torch.Tensor) -> torch.Tensor:
            if isinstance(value, ColoTensor):  # a sharded weight is one tensor for all the replicas
                return value.detach() * (self.num_processes if reduction == "sum" else 1)
            everyone = self.gather(value.unsqueeze(0))
            if reduction == "max":
                return everyone.amax(0)
            return everyone.sum(0) / len(everyone) if reduction == "mean" else everyone.sum(0)

        return recursively_apply(combine, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return batches.pad_to_longest(tensor, self._colo_replicas(), dim, pad_index, pad_first)

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        batch = self.colo.ensure_mesh().batch
        replicas = SimpleNamespace(num_processes=batch.size, process_index=batch.index, device=self.device)
        return PartialState.split_between_processes(replicas, inputs, apply_padding)

    def check_trigger(self) -> bool:
        """Any one rank may have set it, not only a whole replica."""
        is_set, self.flag_tensor = bool(self.flag_tensor), None  # type: ignore[has-type]
        return bool(self.colo.ensure_mesh().world.all_reduce_max([is_set], "the trigger")[0])
