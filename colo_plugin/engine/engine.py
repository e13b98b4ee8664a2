"""Runs forward and backward passes over all axes. The Trainer and hand-written loops share it."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.activations.offload import Offloader
from colo_plugin.activations.stash import Stash
from colo_plugin.comm.group import MAX
from colo_plugin.comm.mesh import ParallelMesh
from colo_plugin.config import Refusal, Settings
from colo_plugin.engine.buffers import Buffers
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
from colo_plugin.pipeline.unscheduled import BARE_BACKWARD, UnscheduledCalls
from colo_plugin.tensor_parallel.hooks import is_watched
from colo_plugin.zero.store import ParamStore

logger = logging.getLogger("colo_plugin")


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
        self.device = open_device(
            mesh.device,
            settings.device_memory,
            emulate=settings.placement is not None or bool(settings.offload_activations),
            offloads=settings.offloads or bool(settings.offload_activations),
        )
        self.context = PassContext(mesh.tp, self.device.torch_device)
        self.statistics = Statistics(self.device, mesh)
        self.store = ParamStore(self.device, mesh, self.context, settings.placement, self._sample_memory)
        self.stash = self._open_stash() if settings.offload_activations else None
        self.offloader = Offloader(self.stash, self.context) if self.stash else None
        self.gradients = Gradients(self.store, mesh, loss_scale)
        self.buffers = Buffers(mesh)
        self.pipeline: Executor | None = None
        self.unscheduled: UnscheduledCalls | None = None
        if settings.pp > 1:
            stages = Stages(self.context, settings.pp, settings.pp * settings.virtual_stages_per_rank, is_watched)
            self.pipeline = Executor(stages, mesh, settings.pick_schedule(recomputes))
            self.unscheduled = UnscheduledCalls(self.pipeline, mesh.tp, mesh.replica)
        self.seed = mesh.world.broadcast_object(torch.initial_seed(), "the seed")
        self.rng = RngFork(self.context.device)
        self.num_forwards = 0  # in this step
        self._modules: list[list[nn.Module]] = []
        self._before_forward: list[Callable[[int], None]] = []
        self._has_warned = False
        self._has_run_backward = False  # in this step
        self._is_in_bare_backward = False
        self.context.on_bare_backward = self._join_bare_backward

    def _open_stash(self) -> Stash:
        tp, is_on_demand = self.mesh.tp, self.settings.placement == "auto"
        stash = Stash(self.device, is_on_demand, lambda count: tp.all_reduce_max([count], "what to offload")[0])
        if is_on_demand:
            self.device.spillable = stash
        return stash

    @property
    def holds_whole_weights(self) -> bool:
        is_all_lent = bool(self.store.weights.lent) and self.store.weights.lent.issuperset(self.gradients.params)
        return is_all_lent or (not self.mesh.dims.splits_weights and self.store.zero_stage < 3)

    def storage_of(self, spec: ParamSpec) -> ParamStore | None:
        return self.store if self.mesh.pp.index in spec.pp_stages else None

    def watch(self, modules: list[nn.Module], patches: Patches) -> None:
        """Before each pass, put back the wrappers of any of these whose forward was replaced."""
        patches.on_undo(lambda: self._modules.remove(modules))
        self._modules.append(modules)

    def before_forward(self, callback: Callable[[int], None], patches: Patches) -> None:
        """It is told the most tokens that a rank will hold, in each pass but a probe."""
        patches.on_undo(lambda: self._before_forward.remove(callback))
        self._before_forward.append(callback)

    def _announce_tokens(self, tokens: torch.Tensor | None) -> None:
        shape = () if tokens is None else tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape
        *rows, length = shape or (0,)
        if not self.context.state.keeps_whole_rows:
            length = -(-length // self.mesh.cp.size)
        for callback in self._before_forward:
            callback(math.prod(rows) * length)

    def _sample_memory(self) -> None:
        self.statistics.sample_layer("backward" if self.context.state.is_backward else "forward")

    @contextmanager
    def forward_pass(self, tokens: torch.Tensor | None, module: nn.Module | None = None) -> Iterator[None]:
        """`module` is the one that the script called. With none, the pass is inference."""
        mesh, state = self.mesh, self.context.state
        is_training = module is not None and module.training
        has_graph = torch.is_grad_enabled()
        has_lazy_logits = has_graph or state.wants_loss_only
        is_in_step = (has_graph or is_training) and not state.is_probing
        activity = None if is_in_step else "probe" if state.is_probing else ("inference", has_lazy_logits)
        call = f"a forward pass {'with' if has_graph else 'without'} gradients"
        has_hooks = module is not None and bool(module._forward_hooks)
        unhooked = None if state.is_probing or mesh.tp.require_all(call, has_hooks) else module
        self._is_in_bare_backward = False  # one may have raised
        restore_wrappers(itertools.chain(*self._modules))
        if has_graph:
            self.gradients.reopen()
        if has_graph and not state.is_probing:
            mesh.world_calls.start()
        size = (tokens.numel(), tokens.shape[-1]) if tokens is not None and tokens.dim() else (0, 0)
        self.store.begin_forward(activity, *size)
        self._check_tokens(tokens)
        if not state.is_probing:
            self._announce_tokens(tokens)
        if self.stash and self.pipeline:
            self.stash.start_chain()
        if is_training and mesh.world.size > 1 and not state.is_probing:
            self.num_forwards += 1
            self.rng.start(self.seed, state.num_updates, self.num_forwards, mesh.batch.index, mesh.pp.index)
        running = self.context.using(
            is_forward=True, has_graph=has_graph, has_lazy_logits=has_lazy_logits, unhooked=unhooked
        )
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
            self.mesh.stage.all_reduce(extremes, MAX).wait()
            torch._assert_async(
                extremes.sum() == 0,
                "The ranks of one replica ran the model on different tokens. Take batches from a prepared data "
                "loader, and draw random masks in its collator. If you shard the data yourself, do it by replica: "
                "accelerator.process_index and num_processes. A forward pass needs every rank of the replica.",
            )
        if self.pipeline:
            self.pipeline.stages.note_input(fingerprint)

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        self._begin_backward()
        with self._finishing_backward(is_last):
            yield

    def _begin_backward(self) -> None:
        self._has_run_backward = True
        self.gradients.reopen()
        restore_wrappers(itertools.chain(*self._modules))
        self.store.begin_backward()

    @contextmanager
    def _finishing_backward(self, is_last: bool) -> Iterator[None]:
        """Outside a pipeline, the gradients are finished right after the last pass, which finishes the pass too."""
        with self.device.computing(), self.context.using(is_backward=True, is_last_backward=is_last):
            yield
            self.context.run_overlapped()
            if self.stash:
                self.stash.finish_backward()
            if self.pipeline or not is_last:
                self.store.finish_backward()
        self.statistics.sample("backward")

    def _join_bare_backward(self) -> None:
        """The script has called `loss.backward()`. Nothing says if the step follows, so assume that it does."""
        if self._is_in_bare_backward or (self.pipeline and self.pipeline.stages.run):
            return
        if self.pipeline:
            raise Refusal(BARE_BACKWARD)
        if self.gradients.loss_scale:
            if self.autocast_dtype == torch.float16 or self._has_run_backward:
                raise Refusal("fp16 scales the loss, which loss.backward() skips. Call accelerator.backward(loss).")
            self.gradients.loss_scale = None  # for fp16 weights, the script did not ask for a loss scale
        self._is_in_bare_backward = True
        self._begin_backward()
        has_hooks = self.gradients.hooks.begin(self.gradients.params)
        torch.autograd.Variable._execution_engine.queue_callback(partial(self._finish_bare_backward, has_hooks))

    def _finish_bare_backward(self, has_hooks: bool) -> None:
        self._is_in_bare_backward = False
        self.mesh.world_calls.stop()
        with self._finishing_backward(is_last=True):
            if has_hooks:
                self.gradients.hooks.deliver()
        self._finish_gradients()

    def _finish_gradients(self) -> None:
        self.gradients.finish()
        self.buffers.is_due = True

    def backward(self, loss: torch.Tensor, is_last: bool, **options: Any) -> None:
        """`is_last` says that the step follows, so the gradients' reduction can overlap with this pass."""
        loss, hooks = self.gradients.scaled(loss), self.gradients.hooks
        if self.unscheduled:
            self._warn_of_idle_stages(
                "This loop runs one microbatch at a time",
                "call accelerator.pipeline_step(loss_of, microbatches), or let a Trainer's training_step call super()",
            )
            has_hooks = hooks.begin(self.gradients.params)
            self.unscheduled.backward(loss, partial(self.backward_pass, is_last and not has_hooks), **options)
            if has_hooks:
                with self.backward_pass(is_last):
                    hooks.deliver()
        else:
            has_hooks = hooks.begin(self.gradients.params)
            with self.backward_pass(is_last):
                loss.backward(**options)
                if has_hooks:
                    hooks.deliver()
        self.mesh.world_calls.stop()
        if is_last:
            self._finish_gradients()

    def _warn_of_idle_stages(self, cause: str, fix: str) -> None:
        if not self._has_warned and self.mesh.world.index == 0:
            logger.warning(
                f"[colo] {cause}, so only one of the {self.mesh.pp.size} pipeline stages works at any moment. "
                f"To overlap them, {fix}."
            )
        self._has_warned = True

    def run_pipeline(self, loss_of: Callable[[int], torch.Tensor], signatures: Sequence[Hashable]) -> torch.Tensor:
        """Run every microbatch forward and backward. Every rank gets the sum of their losses."""
        self.mesh.replica.require_all("a training step of the pipeline")
        self.gradients.reopen()  # it may be a collective over the stages, which the schedule cannot hold
        self.buffers.before_forward()
        hooks, total = self.gradients.hooks, torch.zeros((), device=self.context.device)
        if not hooks.begin(self.gradients.params):
            self._run_schedule(_Microbatches(self, loss_of, total), signatures)
        else:
            self._warn_of_idle_stages("Hooks on parameters need each microbatch's gradient by itself", "remove them")
            for index, signature in enumerate(signatures):
                if index:
                    hooks.begin(self.gradients.params)
                self._run_schedule(_Microbatches(self, loss_of, total, first=index, ends_step=False), [signature])
                with self.backward_pass(is_last=index == len(signatures) - 1):
                    hooks.deliver()
        self._finish_gradients()
        return self.mesh.pp.broadcast(total, self.mesh.pp.size - 1)

    def _run_schedule(self, microbatches: _Microbatches, signatures: Sequence[Hashable]) -> None:
        assert self.pipeline is not None
        with self.context.using(is_scheduled=True), self.mesh.world_calls.watching(stages_are_apart=True):
            self.pipeline.run(microbatches, signatures)

    def finish_step(self) -> None:
        self.context.start_step(self.context.state.num_updates + 1)
        self.num_forwards = 0
        self._has_run_backward = False
        self.mesh.world_calls.stop()
        self.buffers.after_step()
        if self.unscheduled:
            self.unscheduled.clear()
        if self.stash:
            self.stash.finish_step()
        self.statistics.finish_step()


@dataclass
class _Microbatches:
    """Those of one schedule, which are usually all of the step's."""

    engine: Engine
    loss_of: Callable[[int], torch.Tensor]
    total: torch.Tensor
    first: int = 0
    ends_step: bool = True

    def loss(self, microbatch: int) -> torch.Tensor:
        with self.engine.device.scoring():
            return self.loss_of(self.first + microbatch)

    def accept(self, loss: torch.Tensor) -> torch.Tensor:
        self.total += loss.detach().reshape(())
        return self.engine.gradients.scaled(loss)

    def backward_pass(self, is_last: bool) -> AbstractContextManager[None]:
        return self.engine.backward_pass(is_last and self.ends_step)
