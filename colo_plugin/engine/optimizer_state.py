"""`optimizer.state` as a script sees it: by the model's own parameters, and sharded as their gradients are.

The state of a parameter that is stepped whole is on its owner, and the other ranks see none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from colo_plugin.checkpoint.nested import map_tensors_in
from colo_plugin.comm.group import world_rank
from colo_plugin.engine.gradient_views import is_sliced, over_slice
from colo_plugin.engine.owners import Ownership
from colo_plugin.memory.device import Kind, Place
from colo_plugin.params.parameter import managed_param_of
from colo_plugin.tensor.flat_shard import FlatShard, elements_for, whole_shape
from colo_plugin.tensor.share import Share
from colo_plugin.zero.param_slice import OptimizerState, ParamSlice
from colo_plugin.zero.store import ParamStore

PARTIAL = "colo_partial_state"  # in the first group of a `state_dict` that lacks what other ranks own


def add_state_dict_hooks(optimizer: torch.optim.Optimizer) -> None:
    """`state_dict` gives plain dicts. `load_state_dict` does not round float32 state to half-precision weights."""
    loading: list[dict[str, Any]] = []

    def show_dicts(optimizer: Any, state_dict: dict[str, Any]) -> None:
        if label := getattr(optimizer.state, "partial_label", None):
            state_dict["param_groups"][0][PARTIAL] = label
        state_dict["state"] = {number: dict(entries) for number, entries in state_dict["state"].items()}

    def undo_casts(optimizer: torch.optim.Optimizer) -> None:
        saved = loading.pop()
        loading.clear()
        for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for number, parameter in zip(theirs["params"], ours["params"], strict=True):
                if (param := managed_param_of(parameter)) and param.spec.dtypes.master and number in saved["state"]:
                    entries = saved["state"][number].items()
                    optimizer.state[parameter].update((k, v) for k, v in entries if torch.is_tensor(v) and v.dim())

    optimizer.register_state_dict_post_hook(show_dicts)
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: loading.append(state_dict))
    optimizer.register_load_state_dict_post_hook(undo_casts)


class Binding(NamedTuple):
    """What an optimizer steps in a parameter's place. It is empty on a rank that updates none of its elements."""

    slice: ParamSlice
    share: Share


@dataclass(frozen=True, eq=False)
class Owned:
    """A parameter that is stepped whole. `stand_in` has values only on its owner, during its round."""

    slice: ParamSlice
    stand_in: torch.Tensor
    ownership: Ownership
    writer: int  # the first replica's owner

    @property
    def is_mine(self) -> bool:
        return self.ownership.owner == world_rank()


def is_movable(tensor: torch.Tensor) -> bool:
    """Counters stay where the optimizer put them, and the driver moves bitsandbytes' paged memory."""
    return type(tensor) is torch.Tensor and bool(tensor.dim()) and not getattr(tensor, "is_paged", False)


class StateByParameter(MutableMapping[torch.Tensor, Any]):
    """A view of `held`, which is by slice. Like torch's own, it makes an entry when one is asked for."""

    def __init__(self, store: ParamStore) -> None:
        self.store = store
        self.held = OptimizerState()
        self.bindings: dict[torch.Tensor, Binding] = {}
        self.owned: dict[torch.Tensor, Owned] = {}  # some of those in `bindings`
        self.partial_label: str | None = None  # names this rank and the layout, if other ranks own state

    def key_of(self, parameter: torch.Tensor) -> torch.Tensor:
        if parameter in self.owned:
            return self.owned[parameter].stand_in
        binding = self.bindings.get(parameter)
        return binding.slice.stepped if binding else parameter

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        entries = self.held[self.key_of(parameter)]
        is_by_slice = parameter in self.bindings and parameter not in self.owned
        return _Entries(entries, self.bindings[parameter], self) if is_by_slice else entries

    def __setitem__(self, parameter: torch.Tensor, entries: Mapping[str, Any]) -> None:
        given = dict(entries)
        if owned := self.owned.get(parameter):
            given = map_tensors_in(given, lambda value: value.whole() if isinstance(value, FlatShard) else value)
            kept = given.items() if owned.is_mine else ()
            given = {key: map_tensors_in(value, partial(self._keep_whole, key)) for key, value in kept}
        self.held[self.key_of(parameter)] = {}
        self[parameter].update(given)

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self.held[self.key_of(parameter)]

    def __contains__(self, parameter: Any) -> bool:
        return self.key_of(parameter) in self.held

    def get(self, parameter: torch.Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def pop(self, parameter: torch.Tensor, *default: Any) -> Any:
        if parameter not in self:
            return self.held.pop(parameter, *default)
        entries = self[parameter]
        del self[parameter]
        return entries

    def setdefault(self, parameter: torch.Tensor, default: Any = None) -> Any:
        if parameter not in self:
            self[parameter] = default
        return self[parameter]

    def __iter__(self) -> Iterator[torch.Tensor]:
        parameters = {binding.slice.stepped: parameter for parameter, binding in self.bindings.items()}
        parameters |= {owned.stand_in: parameter for parameter, owned in self.owned.items()}
        return iter([parameters.get(key, key) for key in self.held])

    def __len__(self) -> int:
        return len(self.held)

    def __reduce__(self) -> Any:
        return defaultdict, (dict, {parameter: dict(entries) for parameter, entries in self.items()})

    def keep(self, param_slice: ParamSlice, values: torch.Tensor, as_saved: bool = False) -> torch.Tensor:
        """A copy of one value for each element of the slice, where its weights are."""
        stepped, store = param_slice.stepped, self.store
        is_narrow = as_saved and values.itemsize < 4  # the optimizer chose that, since it only ever saw float32
        dtype = stepped.dtype if values.is_floating_point() and not is_narrow else values.dtype
        if not stepped.numel():  # an empty stand-in has a device of its own
            return torch.empty_like(stepped, dtype=dtype)
        place = store.place_of(param_slice.param)
        kept = store.device.empty(stepped.numel(), dtype, place, Kind.OPTIMIZER).view(stepped.shape)
        with store.device.on_host():
            return kept.copy_(values.detach().reshape(stepped.shape))

    def _stays_on_host(self, key: str, value: torch.Tensor) -> bool:
        """As in torch's `load_state_dict`, which puts any other scalar beside its parameter."""
        return key == "step" and not value.dim() and not self.held.counters_follow

    def _keep_whole(self, key: str, value: torch.Tensor) -> torch.Tensor:
        device = self.store.device
        if not value.dim():
            return value.to("cpu" if self._stays_on_host(key, value) else device.torch_device, copy=True)
        if not is_movable(value):
            return value
        place = Place.HOST if self.store.offloads else Place.DEVICE
        kept = device.empty(value.numel(), value.dtype, place, Kind.OPTIMIZER).view(value.shape)
        with device.on_host():
            return kept.copy_(value.detach())

    def keep_other(self, stepped: torch.Tensor, key: str, value: Any) -> Any:
        """A step count or the like."""
        if not isinstance(value, torch.Tensor):
            return map_tensors_in(value, partial(self.keep_other, stepped, key))
        # An offloaded slice may move, and a scalar on the host suits it in either place.
        suits_both = self.store.offloads and not value.dim() and not self.held.counters_follow
        return value.to("cpu" if suits_both or self._stays_on_host(key, value) else stepped.device)


class _Entries(MutableMapping[str, Any]):
    """One parameter's state."""

    def __init__(self, held: dict[str, Any], binding: Binding, state: StateByParameter) -> None:
        self.held = held
        self.slice, self.share = binding
        self.state = state

    def __getitem__(self, key: str) -> Any:
        self.state.store.device.finish_background()
        self.state.held.is_exposed = True
        value = self.held[key]
        is_elementwise = key != "step" and getattr(value, "shape", None) == self.slice.stepped.shape
        if is_elementwise and is_sliced(self.slice.param):
            return over_slice(self.slice.param, self.share, value, partial(self._replace, key))
        return value

    def _replace(self, key: str, value: torch.Tensor) -> torch.Tensor:
        self[key] = value
        return self[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.state.store.device.finish_background()
        param, stepped = self.slice.param, self.slice.stepped
        if key == "step" or not isinstance(value, torch.Tensor) or whole_shape(value) != param.spec.shape:
            self.held[key] = self.state.keep_other(stepped, key, value)
        elif is_sliced(param) or isinstance(value, FlatShard) or value.dtype != stepped.dtype:
            self.held[key] = self.state.keep(self.slice, elements_for(self.share, value.detach()))
        else:
            self.held[key] = value.to(stepped.device).contiguous()

    def __delitem__(self, key: str) -> None:
        del self.held[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
