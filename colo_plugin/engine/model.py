"""A model after `parallelize`: reading and setting its whole weights, and giving it back as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.gather import Gatherer, Held
from colo_plugin.checkpoint.resharding import Resharder
from colo_plugin.comm.group import Group, world_rank
from colo_plugin.engine.engine import Engine
from colo_plugin.params.adoption import release
from colo_plugin.params.four_bit_parts import put_together
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.params.spec import ParamSpec
from colo_plugin.params.structure import ModelStructure
from colo_plugin.plan import Plan
from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor_parallel.region import Region


def move_buffers(root: nn.Module, device: torch.device) -> None:
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = realize(buffer).to(device)


def _on_host_later(tensor: torch.Tensor) -> Deferred:
    return Deferred(tensor.shape, tensor.dtype, "cpu", lambda: tensor.to("cpu", copy=True))


@dataclass(frozen=True, eq=False)
class ShardedModel:
    """The user's own model, changed in place. `patches` holds every change, so `unshard` leaves none behind."""

    structure: ModelStructure
    engine: Engine
    plan: Plan
    params: list[ManagedParam]  # the same list on every rank, other stages' included
    regions: list[Region]  # of this stage
    probed: frozenset[Region]
    fused: Mapping[str, int]  # how many modules each kind of fused kernel stands in for
    patches: Patches

    @property
    def root(self) -> nn.Module:
        return self.structure.root

    @property
    def is_lent(self) -> bool:
        """Inside `gathered(model)`, its parameters are plain."""
        return self.engine.store.weights.lent.issuperset(self.params)

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        """Set weights and buffers from whole values, keyed as in `state_dict`."""
        engine = self.engine
        engine.device.synchronize()
        with torch.no_grad(), engine.device.on_host():
            for name, param in self.named_params().items():
                if name in values and param.storage is not None:
                    engine.store.weights.load(param, values[name])
            for name, buffer in self.root.named_buffers(remove_duplicate=False):
                if name in values:
                    buffer.copy_(realize(values[name]))
            engine.store.weights.refresh(self.params)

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
        with self._gathering_values(group) as value_of:
            yield self.whole_state(value_of) if value_of else None

    @contextmanager
    def _gathering_values(self, group: Group) -> Iterator[Callable[[ParamSpec], torch.Tensor] | None]:
        if self.is_lent:  # inside `gathered`, where one rank may come alone
            lent = {param.spec.name: param.public.detach() for param in self.params}
            with group.failing_together("saving the model"), self.engine.device.on_host():
                yield None if group.index else lambda spec: _on_host_later(lent[spec.name])
            return
        gatherer = Gatherer(self._held(group), group)
        with group.failing_together("saving the model"), self.engine.device.on_host():
            if group.index:
                gatherer.serve()
                yield None
                return
            try:
                yield lambda spec: gatherer.deferred(spec.name, spec.shape, spec.dtypes.stored)
            finally:
                gatherer.dismiss()

    @contextmanager
    def resharding(self) -> Iterator[tuple[dict[str, torch.Tensor], Resharder]]:
        """On every rank, a `state_dict` of deferred tensors, and the object that fetches their values."""
        world, device = self.engine.mesh.world, self.engine.device
        resharder = Resharder(self._held(world), world)
        device.synchronize()
        with device.on_host(), device.all_cores():
            state = self.whole_state(lambda spec: resharder.deferred(spec.name, spec.shape, spec.dtypes.stored))
            yield state, resharder

    def _held(self, group: Group) -> Held:
        """This rank's pieces of the weights, once edits and buffers are up to date."""
        if group.size == self.engine.mesh.world.size > 1:
            self.engine.gradients.check_edits()
        held = {}
        for param in self.params:
            if param.storage is not None:
                start, stop, values = param.storage.stored(param)
                if start < stop or not param.spec.shape.numel():
                    held[param.spec.name] = (Extent(param.layout.block(world_rank()), start, stop), values)
        self.engine.buffers.share_across_stages()
        return held

    def holds_whole(self, param: ManagedParam) -> bool:
        """Whether every rank stores all of it."""
        dims = self.engine.mesh.dims
        return not param.spec.is_split and dims.size("pp", *param.spec.storage_axes) == 1

    def copy_of_whole(self, param: ManagedParam, device: torch.device) -> torch.Tensor:
        self.engine.device.synchronize()
        with self.engine.device.on_host():
            return self.engine.store.stored(param)[2].detach().to(device, copy=True).view(param.spec.shape)

    def is_as_planned(self) -> bool:
        """False once the script has added or replaced a part of the model."""
        has_same_modules = set(self.root.modules()) == set(self.structure.modules.values())
        return has_same_modules and set(map(id, self.root.parameters())) == {id(param.public) for param in self.params}

    def unshard(self) -> None:
        """Undo everything. Every rank ends with the whole model in host memory, in the same `Parameter` objects."""
        if not self.engine.store.weights.lent.isdisjoint(self.params):
            raise RuntimeError("A model cannot be gathered for good, or sharded anew, inside gathered(). End it first.")
        wholes = self._wholes_on_host()
        held = {module: dict(module._parameters.items()) for module in self.structure.modules.values()}
        self.patches.undo()
        move_buffers(self.root, torch.device("cpu"))
        for module, parameters in held.items():  # the script may have added or replaced some
            module._parameters = parameters
        for param in self.params:
            release(param, wholes.pop(param))
        put_together(self.root)

    def _wholes_on_host(self) -> dict[ManagedParam, torch.Tensor]:
        if self.engine.mesh.replica.size == 1 and all(map(self.holds_whole, self.params)):
            return {param: self.copy_of_whole(param, torch.device("cpu")) for param in self.params}
        world = self.engine.mesh.world
        with self._gathering_values(world) as value_of:
            wholes = {param: realize(value_of(param.spec)) for param in self.params} if value_of else {}
        for param in self.params:
            whole = wholes[param] if value_of else torch.empty(param.spec.shape, dtype=param.spec.dtypes.stored)
            wholes[param] = world.on_host().broadcast(whole)
        return wholes
