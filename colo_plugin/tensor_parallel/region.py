"""Runs split layers.

A region starts out gathered: each column gathers its output and the row splits its input, so the module's own code
sees whole tensors, and any architecture is exact. Once a probe has shown it safe, the region turns local.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.config import Refusal
from colo_plugin.ops.entry import enter, entry_of
from colo_plugin.ops.linear import LocalLinear, compute_dtype
from colo_plugin.ops.mappings import GatherFromTPRegion, ReduceFromTPRegion, ScatterToTPRegion, last_dim_layout
from colo_plugin.ops.sequence import ReduceScatterToSequenceRegion
from colo_plugin.ops.tokens.shard import on_own_tokens
from colo_plugin.params.module_view import params_of
from colo_plugin.params.parameter import LocalView, ManagedParam
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import first_tensor
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor.layout import TensorLayout
from colo_plugin.tensor_parallel.local_heads import PER_HEAD_ARGUMENTS, localize, own_heads_of
from colo_plugin.tensor_parallel.plan import Projection, RegionPlan, TensorPlan

Linears = Mapping[nn.Module, LocalLinear]
Arguments = dict[str, Any]


class Mode(Enum):
    """Where a region's collectives are."""

    GATHERED = "gathered"
    FROM_INPUTS = "local from the module's inputs"
    FROM_COLUMNS = "local from the columns' inputs"  # for a module that also uses its input whole, as a residual


class SplitLayers:
    """Adds the collectives to the layers that this pipeline stage holds."""

    def __init__(self, plan: TensorPlan, linears: Linears, context: PassContext, patches: Patches) -> None:
        self.linears = [SplitLinear(projection, linears) for projection in plan.loose if _is_here(projection.base)]
        for linear in self.linears:
            wrap_forward(linear.projection.module, Slot.TENSOR_PARALLEL, linear.gathered, patches)
        blocks = [LinearRegion(each, linears, patches) for each in plan.regions if _is_here(each.row.base)]
        self.linears += [linear for block in blocks for linear in (*block.columns, block.row)]
        experts = [ExpertsRegion(module, context, patches) for module in plan.experts if _is_here(module)]
        self.regions: list[Region] = [*blocks, *experts]
        # Replicated weights whose gradients are summed over tp, however their regions run.
        parts = [*plan.expert_adapters, *(module for linear in self.linears for module in linear.parts)]
        self.partial = [param for module in parts for param in params_of(module).values() if not param.spec.split]
        for param in self.partial:
            param.is_partial = True


def _is_here(module: nn.Module) -> bool:
    return all(param.storage is not None for param in params_of(module).values())


def never() -> bool:
    return False


def _enter(x: torch.Tensor, context: PassContext) -> torch.Tensor:
    return on_own_tokens(lambda x: enter(x, context), x)


def _reduce(x: torch.Tensor, context: PassContext) -> torch.Tensor:
    return on_own_tokens(lambda x: ReduceFromTPRegion.apply(x, context), x)


def _was_gathered(x: torch.Tensor) -> bool:
    """By sequence parallelism, which has then brought it inside the region."""
    entry = entry_of(x)
    return entry is not None and entry.shard is not None


def _has_dropout(module: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0 and (name == "p" or "drop" in name)
        for member in module.modules()
        for name, value in vars(member).items()
    )


class SplitLinear:
    """A column-parallel or row-parallel linear layer with its own collectives."""

    def __init__(self, projection: Projection, linears: Linears) -> None:
        self.projection = projection
        self.param = linears[projection.base].param
        self.context = self.param.context
        assert self.param.spec.matrix_split is not None
        self.split = self.param.spec.matrix_split
        self.width = self.param.spec.matrix_shape[self.split.dim]
        self.linears = linears
        self.parts = [projection.base, *projection.adapter_inputs, *projection.adapter_outputs]
        self.whole_halves = projection.adapter_outputs if projection.is_row else projection.adapter_inputs
        self.shows_shards = list(projection.module.modules())[1:]
        self.is_open: Callable[[], bool] = never
        for module in self.parts:
            linears[module].can_overlap = True
        if projection.is_row:
            for module in (projection.base, *projection.adapter_outputs):
                linears[module].adds_bias = self.context.tp.index == 0

    def layout(self, x: torch.Tensor) -> TensorLayout:
        return last_dim_layout(x, self.width, self.split, self.context)

    def partial_adapters(self) -> list[ManagedParam]:
        return [param for module in self.whole_halves for param in params_of(module).values()]

    def wrap_parts(self, patches: Patches) -> None:
        """While it is open, the base layer and each adapter gather for themselves."""
        for module in self.parts:
            wrap_forward(module, Slot.TENSOR_PARALLEL, partial(self._part, module), patches)

    def _part(self, module: nn.Module, forward: Forward, x: torch.Tensor) -> torch.Tensor:
        if not self.is_open():
            return forward(x)
        if module not in self.whole_halves:
            return self._gathered(forward, x)
        with Patches() as patches:
            patches.set(self.linears[module], "adds_bias", True)
            return forward(x)

    def gathered(self, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return forward(x, *args, **kwargs) if self.is_open() else self._gathered(forward, x, *args, **kwargs)

    def _gathered(self, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.projection.is_row:
            x = on_own_tokens(lambda x: ScatterToTPRegion.apply(x, self.layout(x), self.context), x)
            return _reduce(forward(x, *args, **kwargs), self.context)
        output = forward(_enter(x, self.context), *args, **kwargs)
        return on_own_tokens(lambda y: GatherFromTPRegion.apply(y, self.layout(y), self.context), output)


class Region:
    """A block with split weights. In every `Mode`, it takes and gives the same values on all the tp ranks."""

    local_modes: tuple[Mode, ...] = (Mode.FROM_INPUTS,)

    def __init__(self, module: nn.Module, context: PassContext, patches: Patches) -> None:
        self.module = module
        self.context = context
        self.mode = Mode.GATHERED
        self.local_patches = Patches()
        self.is_localized = False
        self.shows_shards = list(module.modules())[1:]  # to a hook, while it runs locally
        self.is_open: Callable[[], bool] = never
        parameters = inspect.signature(module.forward).parameters.values()
        self.positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        wrap_forward(module, Slot.TENSOR_PARALLEL, self._forward, patches)
        patches.on_undo(self.local_patches.undo)

    def set_mode(self, mode: Mode) -> None:
        self.mode = mode
        self.switch(mode != Mode.GATHERED)

    def runs_locally(self) -> bool:
        """In the running pass. The module's attributes are made to match."""
        self.switch(self.mode != Mode.GATHERED and not self.is_open())
        return self.is_localized

    def switch(self, is_local: bool) -> None:
        if is_local != self.is_localized:
            self.is_localized = is_local
            self.local_patches.undo()
            if is_local:
                self.localize()

    def localize(self) -> None:
        raise NotImplementedError

    def bind(self, forward: Forward, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Forward, Arguments]:
        """All the arguments by name, and a function that passes such a mapping on as the caller did."""
        names = [*self.positional, *(f"argument{index}" for index in range(len(args)))][: len(args)]

        def call(arguments: Arguments) -> Any:
            named = dict(arguments)
            return forward(*[named.pop(name) for name in names], **named)

        return call, dict(zip(names, args, strict=True)) | kwargs

    def _forward(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.runs_locally():
            return forward(*args, **kwargs)
        return self.run_locally(*self.bind(forward, args, kwargs))

    def run_locally(self, call: Forward, arguments: Arguments) -> Any:
        raise NotImplementedError

    def enter(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.enter, value))
        is_outside = isinstance(value, torch.Tensor) and value.requires_grad and not _was_gathered(value)
        return _enter(value, self.context) if is_outside else value


class ExpertsRegion(Region):
    """Experts that are stacked in one tensor, each split like an MLP."""

    def localize(self) -> None:
        for name, param in params_of(self.module).items():
            if param.spec.split:
                self.local_patches.set(param, "view", LocalView())
            elif name == "down_proj_bias":
                self.local_patches.set(param, "view", LocalView(is_zeroed=self.context.tp.index > 0))

    def run_locally(self, call: Forward, arguments: Arguments) -> Any:
        # Both sums are of products in the compute dtype, though the module may keep them in a wider one.
        (first, hidden), *others = arguments.items()
        if isinstance(hidden, torch.Tensor) and hidden.requires_grad:
            hidden = enter(hidden, self.context, compute_dtype(hidden))
        else:
            hidden = self.enter(hidden)
        output = call({first: hidden} | {name: self.enter(value) for name, value in others})
        return ReduceFromTPRegion.apply(output.to(compute_dtype(output), copy=True), self.context).to(output.dtype)


class LinearRegion(Region):
    """Attention, or an MLP: column-parallel layers, and then one row-parallel layer."""

    local_modes = (Mode.FROM_INPUTS, Mode.FROM_COLUMNS)

    def __init__(self, plan: RegionPlan, linears: Linears, patches: Patches) -> None:
        self.row = SplitLinear(plan.row, linears)
        super().__init__(plan.module, self.row.context, patches)
        self.heads = plan.heads[self.context.tp.index] if plan.heads else None
        self.rng = RngFork(self.context.device) if _has_dropout(plan.module) else None
        self.entered: dict[torch.Tensor, torch.Tensor] = {}  # so that q, k and v share one reduction
        self.scatters_sequence: Callable[[], bool] = never  # the row's all-reduce is then a reduce-scatter
        self.only_projects_input = False  # nothing but linear layers reads it, so it may come in the compute dtype
        if self.heads:
            self.shows_shards.append(plan.module)  # it returns each head's weights
        self.columns = [SplitLinear(column, linears) for column in plan.columns]
        for column in self.columns:
            wrap_forward(column.projection.module, Slot.TENSOR_PARALLEL, partial(self._column, column), patches)
        wrap_forward(plan.row.module, Slot.TENSOR_PARALLEL, self._row, patches)

    def localize(self) -> None:
        if self.heads:
            localize(self.module, self.heads, self.row.width, self.local_patches)

    def run_locally(self, call: Forward, arguments: Arguments) -> Any:
        num_whole_reads = self.row.param.num_whole_reads
        try:
            output = call({name: self._local_argument(name, arguments) for name in arguments})
        finally:
            self.entered.clear()
            if self.rng:
                self.rng.end()
        if self.row.param.num_whole_reads != num_whole_reads:
            raise Refusal(
                f"{type(self.module).__name__} now reads {self.row.param.spec.name} itself, where it called that layer "
                "when the model was sharded. Replace its forward before the model is sharded."
            )
        return output

    def _local_argument(self, name: str, arguments: Arguments) -> Any:
        value = arguments[name]
        if self.heads and name in PER_HEAD_ARGUMENTS and isinstance(value, torch.Tensor):
            batch_size = len(first_tensor(arguments))
            is_whole = own_heads_of(name, value, self.heads, batch_size) is not value
            return own_heads_of(name, self.enter(value), self.heads, batch_size) if is_whole else value
        return self.enter(value) if self.mode == Mode.FROM_INPUTS else value

    def _column(self, column: SplitLinear, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.runs_locally():
            return column.gathered(forward, x, *args, **kwargs)
        if self.mode == Mode.FROM_COLUMNS:
            x = self.entered[x] if x in self.entered else self.entered.setdefault(x, self.enter(x))
        # Dropout must draw alike on the replicated input, and differently on the shards that follow.
        if self.rng:
            self.rng.end()
        output = forward(x, *args, **kwargs)
        if self.rng and self.module.training:
            self.rng.branch(self.context.tp.index)
        return output

    def _row(self, forward: Forward, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.runs_locally():
            return self.row.gathered(forward, x, *args, **kwargs)
        output = forward(x, *args, **kwargs)
        if self.rng:
            self.rng.end()
        if not self.scatters_sequence():
            return _reduce(output, self.context)
        if self.rng:  # a dropout after the row now sees a shard too
            self.rng.branch(self.context.tp.index)
        return ReduceScatterToSequenceRegion.apply(output, self.context)
