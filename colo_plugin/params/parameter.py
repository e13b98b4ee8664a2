"""One parameter at run time: what the model's code reads for it, and where its gradient goes.

The same weight appears as up to four tensors:

    public     the script's own `Parameter`: a `ColoTensor` if it is split, offloaded or in a pipeline
    stored     this rank's share, in a flat chunk on the device or the host
    local      this tp and ep rank's block, whole over dp and on the device; if paged, only while its unit runs
    read       what `module.weight` gives while the model runs: `local`, or a `Deferred` for what is not here
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.config import Refusal
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.public import LINK, NATIVE, Hooks
from colo_plugin.params.spec import ParamSpec
from colo_plugin.tensor.deferred import Deferred, refuse_edit, unreadable
from colo_plugin.tensor.layout import ProcessMesh, Replicate, TensorLayout
from colo_plugin.tensor.transfer import drop_borrowed, take

Owner = tuple[nn.Module, str]  # a module and an attribute


class Storage(Protocol):
    """What holds this rank's weights and gradients."""

    offloads: bool

    def read(self, param: ManagedParam) -> torch.Tensor:
        """The local values, on the device. They are gathered if need be."""

    def read_as(self, param: ManagedParam, dtype: torch.dtype) -> torch.Tensor:
        """The same in a compute dtype, in which they may have been gathered or kept."""

    def lend(self, param: ManagedParam) -> torch.Tensor | None:
        """The same for the model's own code, if the parameter's unit is running."""

    def stored(self, param: ManagedParam) -> tuple[int, int, torch.Tensor]:
        """Which elements of the flattened local block this rank stores, and their values."""

    def gradient(self, param: ManagedParam) -> AbstractContextManager[tuple[torch.Tensor, bool]]:
        """The buffer to add to, and whether it still holds garbage and must be overwritten."""

    def reserve(self, nbytes: int) -> None:
        """The running layer is about to take this much, which its batch's shape does not tell."""

    def before_write(self, param: ManagedParam) -> None:
        """The script is about to change the stored weights."""

    def thaw(self, param: ManagedParam) -> None:
        """Make room for the gradient of a parameter that was frozen when the model was sharded."""


class GradientViews(Protocol):
    """What a script sees as `.grad`."""

    def read(self, param: ManagedParam) -> torch.Tensor | None: ...

    def assign(self, param: ManagedParam, grad: torch.Tensor | None) -> None: ...

    def differentiate(self, *args: Any, **kwargs: Any) -> Any: ...


class LateReader(Protocol):
    """A result of a forward pass that has yet to be computed from the weights."""

    def keep_weights(self, copy_of: Callable[[ManagedParam], torch.Tensor]) -> None:
        """They are about to be updated."""


Destination = Callable[[], AbstractContextManager[tuple[torch.Tensor, bool]]]


class Cast(NamedTuple):
    """A whole weight in the compute dtype."""

    values: torch.Tensor
    version: int  # of the weight that it was made from


@dataclass(frozen=True)
class LocalView:
    """How a block that runs on this rank's heads or features sees a parameter."""

    rows: slice | None = None
    is_zeroed: bool = False  # a bias that another rank adds to the sum


def _layouts(spec: ParamSpec, tp: Group, ep: Group) -> tuple[TensorLayout, TensorLayout]:
    """Of the whole, and of this rank's experts over tp. They are one for any other parameter."""
    over_tp = spec.split or Replicate()
    shape = tuple(replace(spec, split=None).local_shape(0, ep.index))
    tp_layout = TensorLayout(shape, ProcessMesh(tp.ranks, ["tp"]), (over_tp,))
    if spec.experts is None:
        return tp_layout, tp_layout
    grid = [[peer + rank - tp.ranks[tp.index] for rank in tp.ranks] for peer in ep.ranks]
    return TensorLayout(tuple(spec.shape), ProcessMesh(grid, ["ep", "tp"]), (spec.experts, over_tp)), tp_layout


class ManagedParam:
    """Binds a `ParamSpec` to this rank. `storage` is `None` on a pipeline stage that does not hold the parameter."""

    def __init__(
        self,
        spec: ParamSpec,
        public: nn.Parameter,
        owners: list[Owner],
        context: PassContext,
        storage: Storage | None,
        ep: Group | None = None,
    ) -> None:
        self.spec = spec
        self.public: torch.Tensor = public
        self.kind = nn.Parameter if isinstance(public, Deferred) else type(public)
        self.is_sharded = False  # whether that is a ColoTensor
        self.leaf: torch.Tensor | None = None  # the weights as a plain tensor, if they stay whole and on the device
        self.owners = owners  # more than one when tied
        self.context = context
        self.storage = storage
        self.ep = ep if ep and spec.experts else Group.alone()  # the ranks that hold its experts
        self.layout, self.tp_layout = _layouts(spec, context.tp, self.ep)
        self.own_experts = slice(*self.layout.block(world_rank())[0][0]) if spec.experts else None
        self.local_shape = spec.local_shape(context.tp.index, self.ep.index)
        self.experts_dtype: torch.dtype | None = None  # of their products, while its experts' forward runs
        # These two follow from how the block around it runs, which only a probe can tell.
        self.is_partial = False  # replicated, but each tp rank sees only a part of its gradient
        self.view: LocalView | None = None
        self.num_whole_reads = 0
        self.slicing: Hashable = None  # equal for parameters that ZeRO cuts alike
        self.cast: Cast | None = None
        # What the script does with it.
        self.gradients: GradientViews | None = None
        self.hooks: Hooks = OrderedDict()
        self.post_accumulate_hooks: Hooks = OrderedDict()
        self.capture: Destination | None = None  # takes this microbatch's gradient, for the hooks
        self.displaced: torch.Tensor | None = None  # assigned to `.data`; it stands for the stored weights until a step
        self.aliases: list[weakref.ref[torch.Tensor]] = []  # from `.data` and `detach`
        self.data_in_hook: Callable[[], torch.Tensor] | None = None  # gives `.data` while the model's hooks run
        self.late_readers: weakref.WeakSet[LateReader] = weakref.WeakSet()
        self.is_exposed = False  # the script may have written to the weights, or may hold a way to
        self.has_views = False  # of its stored share, through which the script may write unseen
        self.version = 0  # of `leaf`, when edits were last checked
        self.was_aliased = False  # since then
        self.was_edited = False  # on this rank, in a way that its other holders must match

    @property
    def shape(self) -> torch.Size:
        """As the script sees it: this rank's block under plain tp or ep, and otherwise the whole."""
        return self.local_shape if self.storage is not None and not self.spec.is_paged else self.spec.shape

    @property
    def requires_grad(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():  # much quicker
            return self.public.requires_grad

    @property
    def may_be_edited(self) -> bool:
        return self.is_exposed or (self.leaf is not None and self.leaf._version != self.version)

    @property
    def was_handled(self) -> bool:
        """Whether the script may have edited a weight that is a plain tensor on every rank."""
        if self.is_sharded or self.leaf is None:
            return False
        return self.was_aliased or self.leaf._version != self.version

    def forget_edits(self) -> None:
        self.is_exposed = self.may_be_edited
        self.version = 0 if self.leaf is None else self.leaf._version
        self.was_edited = False
        self.was_aliased = False

    def expose(self) -> None:
        """The script is about to write to the weights, or has got a way to."""
        self.cast = None
        self.is_exposed = True

    def note_alias(self, alias: torch.Tensor) -> None:
        self.expose()
        self.was_aliased = True
        self.aliases = [each for each in self.aliases if each() is not None]
        self.aliases.append(weakref.ref(alias))

    def displace(self, values: torch.Tensor) -> None:
        self.expose()
        self.was_aliased = True
        self.displaced = values
        self.point_at(values)

    def point_at(self, values: torch.Tensor) -> None:
        for tensor in (self.leaf,) if self.is_sharded else (self.leaf, self.public):
            NATIVE["data"].__set__(tensor, values)

    def before_write(self, is_certain: bool) -> None:
        self.expose()
        self.has_views |= not is_certain
        self.was_edited |= is_certain
        if self.storage is not None:
            self.storage.before_write(self)

    def read_gradient(self) -> torch.Tensor | None:
        return self.gradients.read(self) if self.gradients else None

    def set_gradient(self, grad: torch.Tensor | None) -> None:
        assert self.gradients is not None
        self.gradients.assign(self, grad)

    def differentiate(self, *args: Any, **kwargs: Any) -> Any:
        assert self.gradients is not None
        return self.gradients.differentiate(*args, **kwargs)

    def follow_requires_grad(self) -> None:
        if not self.spec.is_trainable and self.requires_grad:
            self.thaw()

    def thaw(self) -> None:
        self.spec = replace(self.spec, is_trainable=True)
        if self.storage is not None:
            self.storage.thaw(self)

    @property
    def anchor(self) -> torch.Tensor | None:
        """The graph input that makes autograd call back for this parameter's gradient."""
        is_learning = self.spec.is_trainable and self.storage is not None and self.requires_grad
        return self.context.anchor if is_learning or self.context.state.is_probing else None

    @property
    def dtype(self) -> torch.dtype:
        """As the running pass reads it."""
        dtypes = self.spec.dtypes
        return dtypes.reduced if self.context.state.upcasts and dtypes.stored.is_floating_point else dtypes.stored

    def local(self) -> torch.Tensor:
        if self.storage is not None:
            return self.storage.read(self).to(self.dtype)
        filler = self.context.note_absent(self.spec.name)
        value = filler if self.dtype.is_floating_point else 0
        return torch.full((), value, dtype=self.dtype, device=self.context.device).expand(self.spec.shape)

    def local_as(self, dtype: torch.dtype) -> torch.Tensor:
        """For a product in `dtype`. Fetch it again in backward, so that no graph pins a copy."""
        return self.local().to(dtype) if self.storage is None else self.storage.read_as(self, dtype)

    def look_up(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows of the local block. Under autocast, a paged table is gathered in the compute dtype, as in FSDP."""
        gathered = self.spec.dtypes.gathered
        is_cast = gathered != self.spec.dtypes.stored and torch.is_autocast_enabled(rows.device.type)
        table = self.local_as(gathered) if is_cast and not self.context.state.upcasts else self.local()
        return nn.functional.embedding(rows, table).to(self.dtype)

    def gradient(self) -> AbstractContextManager[tuple[torch.Tensor, bool]]:
        assert self.storage is not None
        if self.capture is not None:
            return self.capture()
        if self.hooks or self.post_accumulate_hooks:
            raise Refusal(f"A hook on {self.spec.name} runs only if it is added before accelerator.backward(loss).")
        return self.storage.gradient(self)

    def add_gradient(self, grad: torch.Tensor, scale: float = 1.0) -> None:
        with self.gradient() as (buffer, is_garbage):
            if is_garbage and self.spec.experts and grad.dtype != torch.float16:  # float16 might underflow
                torch.mul(grad, scale, out=buffer)
            else:
                (buffer.zero_() if is_garbage else buffer).add_(grad, alpha=scale)

    def read(self) -> torch.Tensor:
        """What the model's own code gets: the whole value, unless its block runs locally."""
        if self.spec.experts and self.storage is not None:
            return self._read_experts()
        if self.view is not None:
            values = self.read_local()
            values = values if self.view.rows is None else values[self.view.rows]
            return values * 0 if self.view.is_zeroed else values
        if self.storage is None or self.spec.split:
            return self.read_deferred()
        if self.spec.is_paged or self.is_partial or self.context.state.is_probing:
            return self.read_local()
        assert self.leaf is not None
        return self.leaf.requires_grad_(self.requires_grad)

    def _read_experts(self) -> torch.Tensor:
        device = self.context.device
        if self.experts_dtype is None:
            message = (
                f"ep_degree has shared out the experts of {self.spec.name}, so inside the model only their own forward "
                "can read it. Read it between passes, with `colo_plugin.gathered(model)`, or remove ep_degree."
            )
            return unreadable(self.spec.shape, self.dtype, device, message)
        # Autocast leaves grouped products alone, and a GPU has no grouped kernel for float32.
        dtype = self.experts_dtype if len(self.spec.shape) == 3 and self.dtype == torch.float32 else self.dtype
        if self.spec.split and self.view is None:
            whole = Deferred(self.tp_layout.shape, dtype, device, cache(lambda: self._gather_over_tp().to(dtype)))
            return ReadParam.apply(self.anchor, self, whole, True)
        if dtype != self.dtype:
            cast = Deferred(self.local_shape, dtype, device, partial(self.local_as, dtype))
            return ReadParam.apply(self.anchor, self, cast, False)
        return self.read_local() * 0 if self.view and self.view.is_zeroed else self.read_local()

    def read_deferred(self, kind: type[Deferred] = Deferred) -> torch.Tensor:
        """The whole value, fetched only if an operation needs it. Much code asks for the dtype or shape alone."""
        produce = cache(self._gather_over_tp) if self.spec.split and self.storage is not None else self.local
        values = kind(self.spec.shape, self.dtype, self.context.device, produce)
        return ReadParam.apply(self.anchor, self, values, bool(self.spec.split)) if self.storage else values

    def _gather_over_tp(self) -> torch.Tensor:
        self.num_whole_reads += 1
        return self.context.redistribute(self.local(), self.tp_layout, self.tp_layout.replicated())

    def read_local(self) -> torch.Tensor:
        assert self.storage is not None
        values = self.storage.lend(self) if self.spec.is_paged else self.storage.read(self)
        if values is None:
            values = Deferred(self.local_shape, self.dtype, self.context.device, self.local)
        elif self.context.state.is_probing:  # a model that edits its weights must not do so in a probe
            values = values.to(self.dtype, copy=not self.spec.is_paged)
        return ReadParam.apply(self.anchor, self, values, False)


class Unsharded(torch.Tensor):
    """A paged weight inside its layer: real storage and no dispatch, as for any tensor.

    It is a temporary copy, so an edit has to be noticed, and one through torch's own `.data` could not be.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        refuse_edit("Assigning .data")


class ReadParam(torch.autograd.Function):
    """Puts a weight's values in the graph, and adds their gradient to its buffer."""

    @staticmethod
    def forward(ctx: Any, anchor: Any, param: ManagedParam, values: torch.Tensor, is_gathered: bool) -> torch.Tensor:
        ctx.params = [param]
        ctx.is_gathered = is_gathered
        if isinstance(values, Deferred):
            values = type(values)(values.shape, values.dtype, values.device, values.source)
            values.lends_storage = True
            return values
        return torch.Tensor._make_subclass(Unsharded, values) if param.spec.is_paged else values.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        (param,) = ctx.params
        if param.context.wants_weight_gradients():
            if ctx.is_gathered:
                grad = drop_borrowed(take(grad, param.tp_layout), param.tp_layout)
            # An expert's gradient is a sum over the ep ranks' tokens, which no reduction will average.
            param.add_gradient(grad, 1 / param.ep.size)
        return None, None, None, None


def managed_param_of(parameter: torch.Tensor) -> ManagedParam | None:
    return vars(parameter).get(LINK)
