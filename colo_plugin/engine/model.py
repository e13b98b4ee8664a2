"""A model after `parallelize`: reading and setting its whole weights, and giving it back as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.gather import Gatherer
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.engine.engine import Engine
from colo_plugin.params.parameter import ManagedParam, params_of
from colo_plugin.params.patches import Patches
from colo_plugin.params.spec import ParamSpec
from colo_plugin.params.structure import ModelStructure
from colo_plugin.plan import Plan
from colo_plugin.tensor.deferred import realize
from colo_plugin.tensor_parallel.region import Region


def move_buffers(root: nn.Module, device: torch.device) -> None:
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = realize(buffer).to(device)


@dataclass(frozen=True, eq=False)
class ShardedModel:
    """The user's own model, changed in place. `patches` holds every change, so `unshard` leaves none behind."""

    structure: ModelStructure
    engine: Engine
    plan: Plan
    params: list[ManagedParam]  # the same list on every rank, other stages' included
    regions: list[Region]  # of this stage
    probed: frozenset[Region]
    patches: Patches

    @property
    def root(self) -> nn.Module:
        return self.structure.root

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        """Set weights and buffers from whole values, keyed as in `state_dict`."""
        engine = self.engine
        engine.device.synchronize()
        with torch.no_grad(), engine.device.on_host():
            for name, param in self.named_params().items():
                if name in values and param.storage is not None:
                    engine.store.load(param, values[name])
            for name, buffer in self.root.named_buffers(remove_duplicate=False):
                if name in values:
                    buffer.copy_(realize(values[name]))
            engine.store.refresh(self.params)

    def named_params(self) -> dict[str, ManagedParam]:
        """A tied one has several names."""
        modules = self.root.named_modules(remove_duplicate=False)
        return {f"{prefix}.{key}".lstrip("."): p for prefix, module in modules for key, p in params_of(module).items()}

    def whole_state(self, value_of: Callable[[ParamSpec], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The `state_dict`, with `value_of(spec)` for each parameter. Tied names get the same object."""
        values = {param: value_of(param.spec) for param in self.params}
        named = self.named_params()
        by_public = {id(param.public): values[param] for param in self.params}
        state = self.root.state_dict(keep_vars=True)
        return {key: values[named[key]] if key in named else by_public.get(id(v), v) for key, v in state.items()}

    @contextmanager
    def gathering(self, group: Group) -> Iterator[dict[str, torch.Tensor] | None]:
        """On the group's first rank, a `state_dict` whose tensors are gathered as they are read. `None` elsewhere."""
        held = {}
        for param in self.params:
            if param.storage is not None:
                start, stop, values = param.storage.stored(param)
                if start < stop or not param.spec.shape.numel():
                    held[param.spec.name] = (Extent(param.layout.block(world_rank()), start, stop), values)
        self._share_buffers()
        gatherer = Gatherer(held, group)
        with group.failing_together("saving the model"), self.engine.device.on_host():
            if group.index:
                gatherer.serve()
                yield None
                return
            try:
                yield self.whole_state(lambda spec: gatherer.deferred(spec.name, spec.shape, spec.dtypes.stored))
            finally:
                gatherer.dismiss()

    def _share_buffers(self) -> None:
        """A layer's running statistics change only on its own stage."""
        for index, layer in enumerate(self.structure.layers if self.engine.pipeline else ()):
            for buffer in layer.buffers():
                buffer.copy_(self.engine.mesh.pp.broadcast(buffer.contiguous(), self.plan.partition.stage_of(index)))

    def unshard(self) -> None:
        """Undo everything. Every rank ends with the whole model in host memory."""
        world = self.engine.mesh.world
        with self.gathering(world) as state:
            names = {param: name for name, param in self.named_params().items()}
            wholes = {param: realize(state[names[param]]) for param in self.params} if state else {}
        parameters = {}
        for param in self.params:
            whole = wholes.pop(param) if wholes else torch.empty(param.spec.shape, dtype=param.spec.dtypes.stored)
            parameters[param] = nn.Parameter(world.on_host().broadcast(whole), param.public.requires_grad)
        self.patches.undo()
        move_buffers(self.root, torch.device("cpu"))
        for param, parameter in parameters.items():
            for module, attribute in param.owners:
                module._parameters[attribute] = parameter
