"""Shards one model in place, and can give it back whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.gather import Gatherer
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.config import refuse
from colo_plugin.engine import probes
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.replicas import make_replicas_equal
from colo_plugin.ops.adoption import HOW_TO_READ, adopt_weights, publish, tune_linears
from colo_plugin.ops.anatomy import Anatomy, count_elements, is_within, lineage
from colo_plugin.ops.patches import Patches
from colo_plugin.ops.weight import weights_of
from colo_plugin.pipeline.cut import Cut, cut_layers, holders, pipeline_problems
from colo_plugin.pipeline.relay import relay
from colo_plugin.tensor.deferred import realize, unreadable
from colo_plugin.tensor_parallel.plan import TensorPlan, plan_tensor_parallel
from colo_plugin.tensor_parallel.region import ExpertsRegion, LinearRegion, Region, SplitLinear


class ShardedModel:
    def __init__(self, anatomy: Anatomy, engine: Engine) -> None:
        self.anatomy, self.engine, self.root, self.patches = anatomy, engine, anatomy.root, Patches()
        settings, topology = engine.settings, engine.topology
        refuse(pipeline_problems(anatomy, settings))
        make_replicas_equal(self.root, topology.world)
        topology.widen_windows(count_elements(self.root))
        plan = plan_tensor_parallel(anatomy, settings.tp)
        self.cut = cut_layers(anatomy, settings) if settings.pp > 1 else Cut((0, len(anatomy.layers)), 1)
        self.weights = adopt_weights(anatomy, plan.splits, engine.scope, self.patches)
        self.linears = tune_linears(anatomy, self.patches)
        self.probe_dtype: torch.dtype | None = None  # probes are sharper without autocast, if the model runs so
        self._move_buffers(engine.scope.device)
        self._place_weights()
        self.regions = self._split_layers(plan)
        self.stage_patches = Patches()
        self.wrap_stages()
        self._guard()
        probes.verify(self)

    def wrap_stages(self) -> None:
        if self.engine.pipeline:
            self.engine.pipeline.stages.add(self.anatomy, self.cut, self.stage_patches)

    def _move_buffers(self, device: torch.device) -> None:
        for module in self.root.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = realize(buffer).to(device)

    def _place_weights(self) -> None:
        engine = self.engine
        if engine.pipeline:
            ranks = holders(self.anatomy, self.cut, probes.read_before_layers(self))
            for weight in self.weights:
                weight.stages = ranks[id(weight.original)]
        engine.gradients.add(self.weights)
        here = [weight for weight in self.weights if engine.topology.pp.index in weight.stages]
        for weight in self.weights:
            if engine.topology.pp.index not in weight.stages:
                publish(weight)
        with engine.topology.world.failing_together("loading its weights"), torch.no_grad():
            engine.store.add(here, self.anatomy.unit_of, publish)

    def _split_layers(self, plan: TensorPlan) -> list[Region]:
        def is_here(module: nn.Module) -> bool:
            return all(weight.home for weight in weights_of(module).values())

        for projection in plan.loose:
            if is_here(projection.base):
                self.patches.wrap(projection.module, "forward", SplitLinear(projection, self.linears).gathered)
        regions: list[Region] = [
            LinearRegion(r, self.linears, self.patches) for r in plan.regions if is_here(r.row.base)
        ]
        return regions + [ExpertsRegion(m, self.engine.scope, self.patches) for m in plan.experts if is_here(m)]

    def _guard(self) -> None:
        anatomy, patches = self.anatomy, self.patches
        above_layers = {"", *(name for stack in anatomy.stacks for name in lineage(stack))}
        main_stack = next(iter(anatomy.stacks), "")
        for name, module in anatomy.modules.items():
            if name in above_layers or isinstance(module, nn.Embedding):
                # Not `forward`, which TRL replaces and peft bypasses.
                patches.wrap(module, "_call_impl", partial(self._call, module, is_within(main_stack, name)))
            if name in above_layers:
                patches.wrap(module, "_apply", self._refuse_conversion)
                patches.wrap(module, "zero_grad", lambda *_, **__: self.engine.gradients.clear())
            if any(weight.split for weight in weights_of(module).values()):
                patches.undoers.append(module.register_state_dict_post_hook(_hide_shards).remove)
        hook = self.root.register_load_state_dict_post_hook(lambda *_: self._refresh_masters())
        patches.undoers.append(hook.remove)

    def _call(
        self, module: nn.Module, spans_stages: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        engine, pipeline = self.engine, self.engine.pipeline
        if engine.scope.is_running:
            return call(*args, **kwargs)
        if pipeline and spans_stages and pipeline.stages.run is None:
            with torch.set_grad_enabled(engine.scope.is_probing and torch.is_grad_enabled()):
                return relay(pipeline, lambda: self._call(module, spans_stages, call, *args, **kwargs))
        inputs = tree_leaves((kwargs.get("input_ids"), args, kwargs.get("inputs_embeds"), kwargs))
        with engine.forward_pass(next((x for x in inputs if isinstance(x, torch.Tensor)), None), module.training):
            return call(*args, **kwargs)

    def _refuse_conversion(self, apply: Any, convert: Callable[..., torch.Tensor], recurse: bool = True) -> nn.Module:
        for dtype in {weight.dtype for weight in self.weights}:
            sample = torch.empty(0, dtype=dtype, device=self.engine.scope.device)
            if convert(sample) is not sample:
                raise RuntimeError("A sharded model cannot change its device or dtype. Convert it before training.")
        return apply.__self__

    def _refresh_masters(self) -> None:
        for chunk in self.engine.store.chunks:
            chunk.drop_copy()
            if self.is_own(chunk.weights[0]):
                chunk.reset_master()

    def is_own(self, weight: object) -> bool:
        return weight in self.weights

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        """Set weights and buffers from whole values, keyed as in `state_dict`."""
        self.engine.device.synchronize()
        with torch.no_grad():
            for name, weight in self.named_weights().items():
                if name in values and weight.home:
                    self.engine.store.chunk_of[weight].load(weight, values[name])
            for name, buffer in self.root.named_buffers(remove_duplicate=False):
                if name in values:
                    buffer.copy_(realize(values[name]))
        self._refresh_masters()

    def named_weights(self) -> dict[str, Any]:
        modules = self.root.named_modules(remove_duplicate=False)
        return {f"{prefix}.{key}".lstrip("."): w for prefix, module in modules for key, w in weights_of(module).items()}

    def whole_state(self, value_of: Callable[[Any], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The `state_dict`, with `value_of(weight)` for each weight. Tied names get the same object."""
        values, named = {weight: value_of(weight) for weight in self.weights}, self.named_weights()
        by_public = {id(weight.public): values[weight] for weight in self.weights}
        state = self.root.state_dict(keep_vars=True)
        return {key: values[named[key]] if key in named else by_public.get(id(v), v) for key, v in state.items()}

    @contextmanager
    def gathering(self, group: Group) -> Iterator[dict[str, torch.Tensor] | None]:
        """On the group's first rank, a `state_dict` whose tensors are gathered as they are read. `None` elsewhere."""
        held = {}
        for weight in self.weights:
            if weight.home:
                start, stop, values = self.engine.store.chunk_of[weight].stored_range(weight)
                if start < stop or not weight.shape.numel():
                    held[weight.name] = (Extent(weight.layout.block(world_rank()), start, stop), values)
        self._share_buffers()
        gatherer = Gatherer(held, group)
        with group.failing_together("saving the model"):
            if group.index:
                gatherer.serve()
                yield None
                return
            try:
                yield self.whole_state(lambda weight: gatherer.deferred(weight.name, weight.shape, weight.dtype))
            finally:
                gatherer.dismiss()

    def _share_buffers(self) -> None:
        """A layer's running statistics change only on its own stage."""
        for index, layer in enumerate(self.anatomy.layers if self.engine.pipeline else ()):
            for buffer in layer.buffers():
                buffer.copy_(self.engine.topology.pp.broadcast(buffer.contiguous(), self.cut.rank_of(index)))

    def unshard(self) -> None:
        """Undo everything. Every rank ends with the whole model in host memory."""
        world, parameters = self.engine.topology.world, {}
        with self.gathering(world) as state:
            names = {weight: name for name, weight in self.named_weights().items()}
            wholes = {weight: realize(state[names[weight]]) for weight in self.weights} if state else {}
        for weight in self.weights:
            whole = wholes.pop(weight) if wholes else torch.empty(weight.shape, dtype=weight.dtype)
            parameters[weight] = nn.Parameter(world.on_host().broadcast(whole), weight.public.requires_grad)
        self.stage_patches.undo()
        self.patches.undo()
        self._move_buffers(torch.device("cpu"))
        for weight, parameter in parameters.items():
            for module, attribute in weight.owners:
                module._parameters[attribute] = parameter


def _hide_shards(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """File writers read a tensor's storage directly, and would save a shard as if it were the whole."""
    for attribute, weight in weights_of(module).items():
        if weight.split:
            message = f"{weight.name} is sharded. Save with trainer.save_model() on every rank. {HOW_TO_READ}"
            state[prefix + attribute] = unreadable(weight.shape, weight.dtype, weight.scope.device, message)
