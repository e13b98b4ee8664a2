"""Runs forward and backward passes over all axes. The Trainer and hand-written loops share it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from colo_plugin.comm.group import MAX
from colo_plugin.comm.topology import Topology
from colo_plugin.config import Settings
from colo_plugin.engine.gradients import Gradients
from colo_plugin.engine.statistics import Statistics
from colo_plugin.memory.choice import open_device
from colo_plugin.ops.randomness import Detour
from colo_plugin.ops.scope import Scope
from colo_plugin.pipeline.executor import Executor
from colo_plugin.pipeline.stage import Stages, Unwind
from colo_plugin.zero.store import ChunkStore


class Engine:
    def __init__(self, settings: Settings, topology: Topology, recomputes: bool = False) -> None:
        self.settings, self.topology = settings, topology
        self.device = open_device(topology.device, settings.device_memory, emulate=settings.placement is not None)
        self.scope = Scope(topology.tp, self.device.torch_device)
        self.store = ChunkStore(self.device, topology.dp, topology.tp, settings.stage, settings.placement)
        self.gradients = Gradients(self.store, topology)
        self.statistics = Statistics(self.device, topology)
        self.store.pager.on_period = lambda: self.statistics.sample("backward" if self.is_in_backward else "forward")
        self.pipeline: Executor | None = None
        if settings.pp > 1:
            self.pipeline = Executor(Stages(self.scope), topology.pp, settings.pick_schedule(recomputes))
        self.seed = topology.world.share(torch.initial_seed(), "the seed")
        self.detour, self.num_forwards = Detour(self.scope.device), 0
        self.is_in_backward = False
        self.autocast_dtype: torch.dtype | None = None
        self.wants_loss_only = False  # in such an evaluation, logits stay a promise

    @property
    def holds_whole_weights(self) -> bool:
        return self.topology.replica.size == 1 and self.store.stage < 3

    @contextmanager
    def forward_pass(self, tokens: torch.Tensor | None, is_training: bool) -> Iterator[None]:
        has_graph, topology = torch.is_grad_enabled(), self.topology
        defers_logits = has_graph or self.wants_loss_only
        is_in_step = (has_graph or is_training) and not self.scope.is_probing
        activity = "training" if is_in_step else "probe" if self.scope.is_probing else ("inference", defers_logits)
        if has_graph:
            self.gradients.reopen()
        size = (tokens.numel(), tokens.shape[-1]) if tokens is not None and tokens.dim() else (0, 0)
        self.store.pager.expect_batch(activity, *size)
        self._check_tokens(tokens)
        if is_training and topology.world.size > 1:
            self.num_forwards += 1
            self.detour.start(
                self.seed, self.scope.num_updates, self.num_forwards, topology.dp.index, topology.pp.index
            )
        state = dict(is_in_forward=True, has_graph=has_graph, defers_logits=defers_logits)
        with self.device.computing(), self.scope.setting(**state):
            try:
                yield
            except Unwind:
                self._finish_forward(is_in_step)
                raise
            finally:
                self.detour.end()
            self._finish_forward(is_in_step)

    def _finish_forward(self, is_in_step: bool) -> None:
        self.store.finish_forward()
        self.statistics.sample("forward")
        if not is_in_step:
            self.store.pager.rest()
            self.store.pager.finish_cycle(self.store.pager.activity)

    def _check_tokens(self, tokens: torch.Tensor | None) -> None:
        """The ranks of one model replica must run the same batch."""
        fingerprint = None
        if tokens is not None and not tokens.is_floating_point() and self.topology.replica.size > 1:
            positions = torch.arange(1, tokens.numel() + 1, device=tokens.device)
            fingerprint = (tokens.flatten() * positions).sum().to(self.scope.device)
            extremes = torch.stack([fingerprint, -fingerprint])
            self.topology.tp.all_reduce(extremes, MAX).wait()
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
        self.store.pager.activity = "training"
        self.store.is_last_backward, self.is_in_backward = is_last, True
        try:
            with self.device.computing():
                yield
                self.scope.run_overlapped()
                self.store.finish_backward()
        finally:
            self.store.is_last_backward = self.is_in_backward = False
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
        job, pp = _PipelineJob(self, loss_of), self.topology.pp
        self.pipeline.run(job, signatures)
        self.gradients.finish()
        return pp.broadcast(job.total, pp.size - 1)

    def finish_step(self) -> None:
        self.scope.num_updates, self.num_forwards = self.scope.num_updates + 1, 0
        self.statistics.finish_step()


class _PipelineJob:
    def __init__(self, engine: Engine, loss_of: Callable[[int], torch.Tensor]) -> None:
        self.engine, self.loss_of = engine, loss_of
        self.total = torch.zeros((), device=engine.scope.device)

    def loss(self, microbatch: int) -> torch.Tensor:
        loss = self.loss_of(microbatch)
        self.total += loss.detach().reshape(())
        return self.engine.gradients.scaled(loss)

    def backward_pass(self, is_last: bool) -> AbstractContextManager[None]:
        return self.engine.backward_pass(is_last)
