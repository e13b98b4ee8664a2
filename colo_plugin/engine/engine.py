"""Runs forward and backward passes over all axes. The Trainer and hand-written loops share it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from colo_plugin.comm.group import MAX
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Settings
from colo_plugin.engine.gradients import Gradients
from colo_plugin.engine.loss_scale import LossScale
from colo_plugin.engine.statistics import Statistics
from colo_plugin.memory.choice import open_device
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import restore_wrappers
from colo_plugin.params.spec import ParamSpec
from colo_plugin.pipeline.executor import Executor
from colo_plugin.pipeline.stage import Stages, Unwind
from colo_plugin.zero.store import ParamStore


class Engine:
    """What all the models of a job share: the device, the store of weights, the gradient and the pipeline.

    Every forward and backward pass runs inside one of its contexts, which keep the ranks' collectives in step.
    """

    def __init__(
        self,
        settings: Settings,
        mesh: ParallelMesh,
        recomputes: bool = False,
        autocast_dtype: torch.dtype | None = None,
        loss_scale: LossScale | None = None,
    ) -> None:
        self.settings = settings
        self.mesh = mesh
        self.autocast_dtype = autocast_dtype
        self.device = open_device(mesh.device, settings.device_memory, emulate=settings.placement is not None)
        self.context = PassContext(mesh.tp, self.device.torch_device)
        self.statistics = Statistics(self.device, mesh)
        self.store = ParamStore(self.device, mesh, self.context, settings.placement, self._sample_memory)
        self.gradients = Gradients(self.store, mesh, loss_scale)
        self.pipeline: Executor | None = None
        if settings.pp > 1:
            stages = Stages(self.context, settings.pp * settings.virtual_stages_per_rank)
            self.pipeline = Executor(stages, mesh.pp, settings.pick_schedule(recomputes))
        self.seed = mesh.world.broadcast_object(torch.initial_seed(), "the seed")
        self.rng = RngFork(self.context.device)
        self.num_forwards = 0  # in this step
        self._modules: list[list[nn.Module]] = []

    @property
    def holds_whole_weights(self) -> bool:
        return self.mesh.replica.size == 1 and self.store.zero_stage < 3

    def storage_of(self, spec: ParamSpec) -> ParamStore | None:
        return self.store if self.mesh.pp.index in spec.pp_stages else None

    def watch(self, modules: list[nn.Module], patches: Patches) -> None:
        """Before each pass, put back the wrappers of any of these whose forward was replaced."""
        patches.on_undo(lambda: self._modules.remove(modules))
        self._modules.append(modules)

    def _sample_memory(self) -> None:
        self.statistics.sample("backward" if self.context.state.is_backward else "forward")

    @contextmanager
    def forward_pass(self, tokens: torch.Tensor | None, is_training: bool) -> Iterator[None]:
        mesh, state = self.mesh, self.context.state
        has_graph = torch.is_grad_enabled()
        has_lazy_logits = has_graph or state.wants_loss_only
        is_in_step = (has_graph or is_training) and not state.is_probing
        activity = None if is_in_step else "probe" if state.is_probing else ("inference", has_lazy_logits)
        restore_wrappers(itertools.chain(*self._modules))
        if has_graph:
            self.gradients.reopen()
        size = (tokens.numel(), tokens.shape[-1]) if tokens is not None and tokens.dim() else (0, 0)
        self.store.begin_forward(activity, *size)
        self._check_tokens(tokens)
        if is_training and mesh.world.size > 1 and not state.is_probing:
            self.num_forwards += 1
            self.rng.start(self.seed, state.num_updates, self.num_forwards, mesh.batch.index, mesh.pp.index)
        running = self.context.using(is_forward=True, has_graph=has_graph, has_lazy_logits=has_lazy_logits)
        with self.device.computing(), running:
            try:
                yield
            except Unwind:
                self._finish_forward(is_in_step)
                raise
            finally:
                self.rng.end()
            self._finish_forward(is_in_step)

    def _finish_forward(self, is_in_step: bool) -> None:
        self.store.finish_forward()
        self.statistics.sample("forward")
        if not is_in_step:
            self.store.finish_inference()

    def _check_tokens(self, tokens: torch.Tensor | None) -> None:
        """The ranks of one model replica must run the same batch."""
        fingerprint = None
        if tokens is not None and not tokens.is_floating_point() and self.mesh.replica.size > 1:
            positions = torch.arange(1, tokens.numel() + 1, device=tokens.device)
            fingerprint = (tokens.flatten() * positions).sum().to(self.context.device)
            extremes = torch.stack([fingerprint, -fingerprint])
            self.mesh.tp.all_reduce(extremes, MAX).wait()
            torch._assert_async(
                extremes.sum() == 0,
                "The tensor-parallel ranks ran the model on different tokens. Take batches from a prepared data "
                "loader, and draw random masks in its collator.",
            )
        if self.pipeline:
            self.pipeline.stages.note_input(fingerprint)

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        self.gradients.reopen()
        restore_wrappers(itertools.chain(*self._modules))
        self.store.begin_backward()
        with self.device.computing(), self.context.using(is_backward=True, is_last_backward=is_last):
            yield
            self.context.run_overlapped()
            self.store.finish_backward()
        self.statistics.sample("backward")

    def backward(self, loss: torch.Tensor, is_last: bool, **options: Any) -> None:
        """`is_last` says that the step follows, so the gradients' reduction can overlap with this pass."""
        if self.pipeline:
            raise RuntimeError(
                "A pipeline runs the forward and backward passes of a whole step together. Call "
                "accelerator.pipeline_step(loss_of, batches), or let a Trainer's training_step call super()."
            )
        with self.backward_pass(is_last):
            self.gradients.scaled(loss).backward(**options)
        if is_last:
            self.gradients.finish()

    def run_pipeline(self, loss_of: Callable[[int], torch.Tensor], signatures: Sequence[Hashable]) -> torch.Tensor:
        """Run every microbatch forward and backward. Every rank gets the sum of their losses."""
        assert self.pipeline is not None
        microbatches = _Microbatches(self, loss_of)
        self.pipeline.run(microbatches, signatures)
        self.gradients.finish()
        return self.mesh.pp.broadcast(microbatches.total, self.mesh.pp.size - 1)

    def finish_step(self) -> None:
        self.context.start_step(self.context.state.num_updates + 1)
        self.num_forwards = 0
        self.statistics.finish_step()


class _Microbatches:
    def __init__(self, engine: Engine, loss_of: Callable[[int], torch.Tensor]) -> None:
        self.engine = engine
        self.loss_of = loss_of
        self.total = torch.zeros((), device=engine.context.device)

    def loss(self, microbatch: int) -> torch.Tensor:
        with self.engine.device.scoring():
            loss = self.loss_of(microbatch)
        self.total += loss.detach().reshape(())
        return self.engine.gradients.scaled(loss)

    def backward_pass(self, is_last: bool) -> AbstractContextManager[None]:
        return self.engine.backward_pass(is_last)
