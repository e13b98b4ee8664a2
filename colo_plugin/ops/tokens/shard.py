"""A tensor with the shape of whole rows, which holds this rank's tokens.

An operation that keeps the tokens apart runs on the local part. Any other first gathers the whole. The model's code
cannot tell, so it computes what one process would, whatever it does with the tokens or their number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from colo_plugin.config import Refusal
from colo_plugin.ops.tokens import rules
from colo_plugin.ops.tokens.aliases import Aliases, Gathered
from colo_plugin.ops.tokens.call import Call
from colo_plugin.ops.tokens.collectives import all_gather, reduce_scatter, scatter
from colo_plugin.ops.tokens.layout import FEWEST_TOKENS, TokenLayout
from colo_plugin.params.pass_state import is_in_autograd
from colo_plugin.params.token_group import TokenGroup
from colo_plugin.tensor.deferred import Deferred
from colo_plugin.tensor.operations import METADATA, is_in_place, operation_name

_OF_LOCAL = frozenset(["requires_grad", "grad_fn", "is_leaf", "version", "is_inference"])
_WATCHING = frozenset(["register_hook", "retain_grad"])
_OF_SHAPE = (METADATA | {"grad"}) - _OF_LOCAL - _WATCHING - {"set", "data_ptr", "untyped_storage"}
Layouts = Sequence[TokenLayout | None]  # one for each leaf of a tree


def _version(x: torch.Tensor) -> int | None:
    return None if x.is_inference() else x._version


def _is_in_custom_forward() -> bool:
    """Unlike `no_grad`, the forward of an autograd function turns off forward-mode gradients too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class TokenShard(Deferred):
    """The graph is built on `local`. The tensor's own node serves only what takes it without calling an operation.

    That is a custom autograd function, for which it stands for the gathered tensor, or a hook on its gradient.
    """

    tokens: TokenLayout
    group: TokenGroup
    has_gaps = False  # a slice of the tokens of several rows, which is not contiguous even where `local` is
    _local: torch.Tensor
    _aliases: Aliases
    _gathered: Gathered | None = None
    _attached_version: int | None = None
    _is_ungraphed = False  # made inside a reentrant checkpoint's forward, where no gradient can be lost
    _is_foreign = False  # a custom autograd function has read it, and may have saved it for its backward
    _awaits_graph = False  # it came back from saved-tensor hooks, and autograd has given a node only to the shard
    __hash__ = object.__hash__

    @classmethod
    def of(cls, local: torch.Tensor, tokens: TokenLayout, group: TokenGroup) -> TokenShard:
        shard = cls(tokens.whole_shape(local.shape), local.dtype, local.device, _no_source)
        shard.tokens = tokens
        shard.group = group
        shard._local = local
        shard._aliases = Aliases(group)
        shard._is_ungraphed = _is_in_custom_forward()
        shard.attach()
        return shard

    def like(self, local: torch.Tensor, tokens: TokenLayout | None = None) -> TokenShard:
        """For a result of this tensor, which may be a view of it."""
        shard = TokenShard.of(local, tokens or self.tokens, self.group)
        if local.untyped_storage() is self._local.untyped_storage():
            shard._aliases = self._aliases
            shard.has_gaps = self.has_gaps
        return shard

    def attach(self) -> None:
        self._attached_version = _version(self._local)
        if self._local.requires_grad and torch.is_grad_enabled():
            with torch._C.DisableTorchFunctionSubclass():  # much quicker
                _Attach.apply(self, self._local)

    def follow_edit(self) -> None:
        """`local` was changed in place."""
        self._aliases.spread_edit()
        self.attach()

    @property
    def local(self) -> torch.Tensor:
        if self._awaits_graph:
            self._awaits_graph = False
            with torch.enable_grad():
                self._route_gradient_through_self()
        if self._aliases.copies and self._aliases.take_edits():
            self.attach()
        return self._local

    def whole(self, about: str = "reading it") -> torch.Tensor:
        """Every cp rank calls it. The result is kept for as long as this tensor or a view of it lives."""
        local = self.local
        if self._gathered is None or self._gathered.whole.requires_grad != local.requires_grad:
            self._gathered = self._aliases.gather(local, self.tokens, about)
        return self._gathered.whole

    def produce(self) -> torch.Tensor:
        return self.whole()

    def own_part(self, other: torch.Tensor, dim: int) -> torch.Tensor:
        """This tensor's tokens of another, which has them along `dim`."""
        tokens = self.tokens.at(dim)
        if isinstance(other, TokenShard) and other.tokens == tokens:
            return other.local
        return scatter(whole_of(other), tokens, self.group)

    def _route_gradient_through_self(self) -> None:
        self._local = _RouteGradient.apply(self, [self.local.detach()])
        self._gathered = None

    def _true_gradient(self, local: torch.Tensor | None) -> torch.Tensor | None:
        """All the ranks' equal losses have added to it."""
        return None if local is None else self.like(local / self.group.ranks.size)

    def _needs_whole(self) -> bool:
        if self._is_ungraphed or not _is_in_custom_forward():
            return self._is_foreign and is_in_autograd() and not torch.is_grad_enabled()
        if self._local.requires_grad and _version(self.local) != self._attached_version:
            raise Refusal(
                "Under cp_degree, a custom autograd function cannot take a tensor that was edited through a view. "
                "Pass it a clone()."
            )
        self._is_foreign = True
        return True

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented  # such an operand may hold shards itself, as a fused gate's pending activation does
        kwargs = kwargs or {}
        name = operation_name(func)
        if func is torch.autograd.grad:
            return _differentiate(*args, **kwargs)
        if name == "grad" and args[0].local.is_leaf:
            return args[0]._true_gradient(args[0].local.grad)
        if name == "set":
            name = _setter_name(func)
        if name in _OF_SHAPE or name in _WATCHING:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
            if name in _WATCHING and not (name == "retain_grad" and args[0].local.is_leaf):
                args[0]._route_gradient_through_self()
            return result
        if name in _OF_LOCAL:
            result = func(args[0].local, *args[1:], **kwargs)
            if is_in_place(func) or func.__name__ == "__set__":
                args[0].attach()
            return args[0] if is_in_place(func) else result
        shards = _shards_in([*args, *kwargs.values()])
        if not any([shard._needs_whole() for shard in shards]):
            result = rules.apply(Call(func, name, args, kwargs, shards[0]))
            if result is not NotImplemented:
                return result
        return _on_wholes(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.detach.default:
            return super().__torch_dispatch__(func, types, args, kwargs)
        # Autograd is unpacking a saved tensor. A checkpoint's input has to stay split, as it was in the forward pass.
        unpacked = args[0].like(args[0]._local.detach())
        unpacked._is_foreign = True
        unpacked._awaits_graph = True
        return unpacked


def _setter_name(func: Any) -> str:
    name = getattr(getattr(func, "__self__", None), "__name__", "data")
    if name == "data":
        raise Refusal("Under cp_degree, an activation's .data cannot be replaced. Use copy_, or a new tensor.")
    return name.strip("_")


def _differentiate(outputs: Any, inputs: Sequence[Any], **options: Any) -> tuple[torch.Tensor | None, ...]:
    outputs, options = tree_map_only(TokenShard, TokenShard.whole, (outputs, options))
    grads = torch.autograd.grad(outputs, [x.local if isinstance(x, TokenShard) else x for x in inputs], **options)
    pairs = zip(inputs, grads, strict=True)
    return tuple(x._true_gradient(grad) if isinstance(x, TokenShard) else grad for x, grad in pairs)


def _no_source() -> torch.Tensor:
    raise AssertionError("A TokenShard produces its own values.")


def _shards_in(values: Sequence[Any]) -> list[TokenShard]:
    found = []
    for value in values:
        if isinstance(value, TokenShard):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _shards_in(value)
    return found


def _on_wholes(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    whole_args, whole_kwargs = tree_map_only(TokenShard, lambda shard: shard.whole(name), (args, kwargs))
    result = func(*whole_args, **whole_kwargs)
    for shard in _shards_in([*args, *kwargs.values()]):
        _ = shard.local  # an edit has to reach its views at once
    return result


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: TokenShard, local: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(shard)
        ctx.tokens = shard.tokens
        ctx.group = shard.group
        return shard

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[None, torch.Tensor | None]:
        return None, None if grad is None else reduce_scatter(whole_of(grad), ctx.tokens, ctx.group)


class _RouteGradient(torch.autograd.Function):
    """Sends the local gradient through the shard's own node, where hooks see the true one of the whole rows."""

    @staticmethod
    def forward(ctx: Any, shard: TokenShard, box: list[torch.Tensor]) -> torch.Tensor:
        ctx.tokens = shard.tokens
        ctx.group = shard.group
        return box.pop()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return all_gather(grad, ctx.tokens, ctx.group, "a hook").div_(ctx.group.ranks.size), None


def whole_of(x: torch.Tensor) -> torch.Tensor:
    return x.whole() if isinstance(x, TokenShard) else x


def split_tokens(x: torch.Tensor, dim: int, group: TokenGroup) -> torch.Tensor:
    """Of a value that all the ranks have. With very few tokens, each rank goes on with all of them."""
    if isinstance(x, TokenShard) or x.shape[dim] < FEWEST_TOKENS * group.ranks.size:
        return x
    tokens = TokenLayout.even(dim, x.shape[dim], group.ranks.size)
    return TokenShard.of(scatter(x, tokens, group).clone(memory_format=torch.contiguous_format), tokens, group)


def on_own_tokens(function: Callable[..., torch.Tensor], x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Call a function that treats each row of features by itself. `others` have the leading dims of `x`."""
    if not isinstance(x, TokenShard):
        return function(x, *map(whole_of, others))
    if x.tokens.dim == x.dim() - 1 and x.is_floating_point():
        return function(x.whole(), *map(whole_of, others))
    return x.like(function(x.local, *(x.own_part(other, x.tokens.dim) for other in others)))


def to_locals(tree: Any) -> tuple[Any, Layouts]:
    """For code that stores or sends plain tensors."""
    leaves, spec = tree_flatten(tree)
    layouts = [leaf.tokens if isinstance(leaf, TokenShard) else None for leaf in leaves]
    if not any(layouts):
        return tree, []
    return tree_unflatten([leaf.local if isinstance(leaf, TokenShard) else leaf for leaf in leaves], spec), layouts


def from_locals(tree: Any, layouts: Layouts, group: TokenGroup | None) -> Any:
    if not layouts:
        return tree
    assert group is not None
    leaves, spec = tree_flatten(tree)
    pairs = zip(leaves, layouts, strict=True)
    return tree_unflatten([TokenShard.of(x, TokenLayout(*each), group) if each else x for x, each in pairs], spec)
