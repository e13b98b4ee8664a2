"""Lazy logits, which are materialised only if someone reads them.

Scaling, capping, casting, shifting and flattening stay lazy, and a cross-entropy consumes the logits block by block.
So the model's own code runs unchanged, and any other operation just gets the full logits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from colo_plugin.ops.cross_entropy import Scaling, fused_cross_entropy
from colo_plugin.ops.linear import LocalLinear, compute_dtype
from colo_plugin.ops.loss_plan import SMALLEST_PLAN, LossPlan
from colo_plugin.ops.mappings import CopyToTPRegion, GatherFromTPRegion, last_dim_layout
from colo_plugin.ops.tokens.shard import TokenShard, on_own_tokens, whole_of
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.operations import METADATA, is_in_place, operation_name

Transform = Callable[[torch.Tensor], torch.Tensor]
# A kernel that reads through `data_ptr` needs the strides of the real logits too.
_MEMORY_LAYOUT = {"data_ptr", "stride", "storage_offset", "is_contiguous"}
_NEEDS_NO_VALUES = METADATA - _MEMORY_LAYOUT - {"set", "register_hook", "retain_grad"}
_ARITHMETIC = {"mul", "rmul", "div", "truediv", "tanh"}
_CASTS = {"float", "to", "contiguous"}


class Head:
    """The forward of a linear layer onto the vocabulary."""

    def __init__(self, linear: LocalLinear, plan: LossPlan = SMALLEST_PLAN) -> None:
        self.linear = linear
        self.plan = plan
        self.param = linear.param
        self.context = linear.param.context

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        hidden = input.to(compute_dtype(input))
        if not self.context.state.has_lazy_logits:
            return self.logits(hidden)
        value = _Value(lambda: self.logits(hidden), self.context)
        if not self.param.is_sharded:
            value.params = [self.param, *filter(None, [self.linear.bias])]
            value.is_small = hidden.shape[:-1].numel() < hidden.shape[-1]
            self.param.late_readers.add(value)
        return _Expression(self, hidden, (), hidden.dtype, value, Scaling()).as_tensor()

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if isinstance(hidden, TokenShard):
            return on_own_tokens(self.logits, hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            if self.param.spec.split is None or self.param.storage is None:
                return self.linear(hidden)
            layout = last_dim_layout(hidden, self.param.spec.shape[0], self.param.spec.split, self.context)
            return GatherFromTPRegion.apply(
                self.linear(CopyToTPRegion.apply(hidden, self.context)), layout, self.context
            )


class _Value:
    """Computed at most once, in the grad mode and from the weights of the forward pass that it belongs to."""

    def __init__(self, compute: Callable[[], torch.Tensor], context: PassContext, parent: _Value | None = None) -> None:
        self.compute = compute
        self.context = context
        self.parent = parent
        self.grad_enabled = torch.is_grad_enabled()
        self.num_updates = context.state.num_updates
        self.tensor: torch.Tensor | None = None
        self.params: list[ManagedParam] = []
        self.is_small = False
        self.kept: dict[ManagedParam, torch.Tensor] = {}  # the weights from before the optimizer's step

    def keep_weights(self, copy_of: Callable[[ManagedParam], torch.Tensor]) -> None:
        """The script still holds these logits, so the smaller is kept: they, or a copy of the head."""
        if self.is_small:
            self.get()
        elif self.tensor is None:
            self.kept = {param: copy_of(param) for param in self.params}

    @property
    def is_stale(self) -> bool:
        return self.parent.is_stale if self.parent else self.num_updates != self.context.state.num_updates

    def get(self) -> torch.Tensor:
        if self.tensor is None:
            if self.is_stale and not (self.parent or self.kept):
                raise RuntimeError("Logits are computed when first read. Read them before the optimizer's step.")
            with torch.set_grad_enabled(self.grad_enabled), Patches() as patches:
                for param, values in self.kept.items():
                    patches.set(param, "displaced", values)
                self.tensor = self.compute()
            self.kept = {}
        return self.tensor

    @property
    def was_read(self) -> bool:
        return self.tensor is not None or (self.parent is not None and self.parent.was_read)


@dataclass(frozen=True)
class _Expression:
    head: Head
    hidden: torch.Tensor  # with the same leading dims as the logits
    transforms: tuple[Transform, ...]
    dtype: torch.dtype
    value: _Value
    scaling: Scaling  # what the transforms amount to
    most_labels: int | None = None  # if the host knows it for the loss that follows

    def as_tensor(self) -> torch.Tensor:
        return _Attach.apply(self.hidden, self.head.param.anchor, self)

    def extend(self, func: Callable[..., Any], rest: tuple[Any, ...], kwargs: dict[str, Any]) -> _Expression | None:
        """`func(logits, *rest)`, still lazy, if that keeps each position's row of logits whole."""
        name, vocabulary = operation_name(func), self.head.param.spec.shape[0]
        if is_in_place(func):
            return None

        def apply(logits: torch.Tensor) -> torch.Tensor:
            return func(logits, *rest, **kwargs)

        after = replace(self, value=_Value(lambda: apply(self.value.get()), self.head.context, self.value))
        if name in _ARITHMETIC and not kwargs and all(isinstance(x, int | float) for x in rest):
            scaling = _then(self.scaling, name, *rest)
            return scaling and replace(after, transforms=(*self.transforms, apply), scaling=scaling)
        if name in _CASTS and not any(isinstance(x, torch.Tensor) for x in rest):
            like = apply(self.hidden.new_empty(0, dtype=self.dtype))
            if like.device == self.hidden.device and like.is_floating_point():
                cast = () if like.dtype == self.dtype else (apply,)
                return replace(after, transforms=(*self.transforms, *cast), dtype=like.dtype)
        if name in ("view", "reshape") and len(rest) > 1 and not kwargs:
            shape = torch.empty(*self.hidden.shape[:-1], vocabulary, device="meta").reshape(rest).shape
            if shape[-1] == vocabulary:
                return replace(after, hidden=self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]))
        if name == "getitem" and _keeps_last_dim(rest[0], self.hidden.dim()):
            return replace(after, hidden=self.hidden[rest[0]])
        return None


def _then(scaling: Scaling, name: str, number: float = 1.0) -> Scaling | None:
    if name == "tanh":
        return Scaling(scaling.scale, 1.0) if scaling.cap is None else None
    return scaling.times(number if "mul" in name else 1 / number) if number else None


def _keeps_last_dim(index: Any, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is Ellipsis or isinstance(part, int | slice) for part in parts):
        return False
    return parts[-1] == slice(None) or (Ellipsis not in parts and len(parts) < ndim)


class LazyLogits(Deferred):
    """Logits with no storage, which hold the expression that would compute them."""

    expression: _Expression
    __hash__ = object.__hash__

    def __setitem__(self, index: Any, value: Any) -> None:
        self.expression.value.get()[index] = value

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if operation_name(func) in _NEEDS_NO_VALUES:
                return func(*args, **kwargs)
        expression = args[0].expression if args and isinstance(args[0], LazyLogits) else None
        # Logits that were read may have been changed in place, so from then on only they count.
        # A custom autograd function runs with no graph, and its result must be real to get its own.
        if (
            expression
            and not (expression.value.was_read or expression.value.is_stale)
            and expression.value.grad_enabled == torch.is_grad_enabled()
        ):
            if func is functional.cross_entropy and _can_fuse(expression, args[1], kwargs):
                return _loss(expression, args[1], kwargs["ignore_index"], kwargs["reduction"])
            if extended := expression.extend(func, args[1:], kwargs):
                return extended.as_tensor()
        args, kwargs = tree_map_only(LazyLogits, _materialize, (args, kwargs))
        return func(*args, **kwargs)


def _materialize(logits: LazyLogits) -> torch.Tensor:
    value = logits.expression.value.get()
    return value if torch.is_grad_enabled() else value.detach()


def _can_fuse(expression: _Expression, target: torch.Tensor, options: dict[str, Any]) -> bool:
    extras = [options[key] for key in ("weight", "size_average", "reduce")]
    is_plain = all(extra is None for extra in extras) and not options["label_smoothing"]
    return is_plain and expression.hidden.dim() == 2 and target.shape == expression.hidden.shape[:1]


def _loss(expression: _Expression, target: torch.Tensor, ignore_index: int, reduction: str) -> torch.Tensor:
    head, hidden = expression.head, expression.hidden
    if isinstance(hidden, TokenShard):
        return _loss_of_split_rows(expression, target, ignore_index, reduction)
    is_labelled = target != ignore_index
    rows = _rows_to_score(is_labelled, expression.most_labels)
    if rows is not None:
        hidden = hidden.index_select(0, rows)
    counts = is_labelled if rows is None else is_labelled[rows]
    labels = (target if rows is None else target[rows]) * counts
    losses = torch.where(counts, fused_cross_entropy(hidden, labels, head.linear, expression.scaling, head.plan), 0)
    if reduction == "mean":
        losses = losses.sum() / counts.sum().clamp(min=1)
    elif reduction == "sum":
        losses = losses.sum()
    elif rows is not None:
        losses = losses.new_zeros(len(target)).index_copy(0, rows, losses)
    return losses if torch.is_autocast_enabled(target.device.type) else losses.to(expression.dtype)


def _loss_of_split_rows(
    expression: _Expression, target: torch.Tensor, ignore_index: int, reduction: str
) -> torch.Tensor:
    """Each cp rank scores its own tokens. The host has counted only the whole rows' labels."""
    is_full = expression.most_labels is not None and expression.most_labels >= len(target)

    def score(hidden: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        own = replace(expression, hidden=hidden, dtype=torch.float32, most_labels=len(target) if is_full else None)
        return _loss(own, target, ignore_index, "none")

    losses = on_own_tokens(score, expression.hidden, target)
    if reduction != "none":
        losses = losses.sum() / ((target != ignore_index).sum().clamp(min=1) if reduction == "mean" else 1)
    return losses if torch.is_autocast_enabled(target.device.type) else losses.to(expression.dtype)


def _rows_to_score(is_labelled: torch.Tensor, most_labels: int | None) -> torch.Tensor | None:
    """The labelled rows, and maybe a few others. `None` is all of them."""
    if most_labels is None:  # a script's own loss; on a GPU, the host waits here for the forward pass
        return is_labelled.nonzero().squeeze(1)
    if most_labels >= len(is_labelled):
        return None
    # An edit through `.data` or NumPy leaves no trace that the count could notice.
    torch._assert_async(is_labelled.sum() <= most_labels, "Labels were added during the forward pass. Edit a copy.")
    return is_labelled.byte().argsort(descending=True, stable=True)[:most_labels]


def with_most_labels(logits: torch.Tensor, count: Callable[[], int]) -> torch.Tensor:
    """The same logits, for a cross-entropy whose target is certain to have no more than `count()` labels."""
    if isinstance(logits, LazyLogits) and logits.expression.value.grad_enabled == torch.is_grad_enabled():
        return replace(logits.expression, most_labels=count()).as_tensor()
    return logits


class _Attach(torch.autograd.Function):
    """Puts lazy logits in the graph, for custom autograd functions, which take them with no chance to intercept."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, anchor: Any, expression: _Expression) -> torch.Tensor:
        ctx.expression = expression
        shape = (*hidden.shape[:-1], expression.head.param.spec.shape[0])
        logits = LazyLogits(shape, expression.dtype, hidden.device, expression.value.get)
        logits.expression = expression
        return logits

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        hidden = whole_of(ctx.expression.hidden).detach().requires_grad_()
        with torch.enable_grad():
            logits = ctx.expression.head.logits(hidden)
            for transform in ctx.expression.transforms:
                logits = transform(logits)
        logits.backward(grad)
        return hidden.grad, None, None
