"""Which operations do not mix tokens, and so run on a `TokenShard`'s local part.

A rule returns `NotImplemented` for a call that it is not sure of. That call gets whole rows, as one with no rule does,
so a missing rule costs time and memory and never changes a result.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch

from colo_plugin.ops.tokens import views
from colo_plugin.ops.tokens.call import Call
from colo_plugin.ops.tokens.layout import TokenLayout
from colo_plugin.tensor.operations import ELEMENTWISE, is_in_place

Rule = Callable[[Call], Any]


def apply(call: Call) -> Any:
    rule = _RULES.get(call.name) or (_pointwise if _is_pointwise(call.name) else None)
    if rule is None or call.kwargs.get("out") is not None:
        return NotImplemented
    if is_in_place(call.func) and (rule in _CHANGING_SHAPE or not call.is_shard(call.args[0])):
        return NotImplemented
    return rule(call)


@cache
def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return name in ELEMENTWISE or (bool(overloads) and torch.Tag.pointwise in overloads[0].tags)


def _pointwise(call: Call) -> Any:
    if call.name == "where" and len(call.args) + len(call.kwargs) == 1:
        return NotImplemented
    from_end = call.tokens.dim - call.shard.dim()
    result = call.with_tensors(lambda x: call.aligned(x, from_end))
    if not isinstance(result, torch.Tensor):
        return NotImplemented
    return call.wrap(result, call.tokens.at(result.dim() + from_end))


def _convert(call: Call) -> Any:
    """Another tensor among the arguments gives only its dtype and device."""
    result = call.with_tensors(lambda x: x.local if call.is_shard(x) else x)  # type: ignore[attr-defined]
    if not call.args or call.args[0] is not call.shard or not isinstance(result, torch.Tensor):
        return result if call.args else NotImplemented
    return call.wrap(result, call.tokens) if result.device == call.shard.device else NotImplemented


def _new(call: Call) -> Any:
    """A buffer with as many tokens in the same dim is split too, since it is likely to be filled from shards."""
    shard, tokens = call.shard, call.tokens
    if not call.acts_on_shard:
        return NotImplemented
    if call.name != "new_tensor" and not call.kwargs.keys() - {"dtype"}:
        shape = call.on_shape(()).shape
        if len(shape) == shard.dim() > 2 and shape[tokens.dim] == tokens.length:
            fill = call.args[2:] if call.name == "new_full" else ()
            own_shape = tokens.local_shape(shape, shard.group.ranks.index)
            return shard.like(call.func(shard.local, own_shape, *fill, **call.kwargs))
    return call.on_local()


def _random(call: Call) -> Any:
    if call.kwargs.get("generator") is not None:
        return NotImplemented
    is_off = call.name == "dropout" and not (call.argument(1, "p") and call.argument(2, "training", True))
    with nullcontext() if is_off else call.shard.group.forked_rng():
        return _pointwise(call)


def _on_features(count_dims: Callable[[Call], int], call: Call) -> Any:
    """It mixes only the last dims."""
    if not call.acts_on_shard or call.tokens.dim >= call.shard.dim() - count_dims(call):
        return NotImplemented
    return call.shard.like(call.on_local())


def _normalized_dims(call: Call) -> int:
    shape = call.argument(1, "normalized_shape")
    return 1 if isinstance(shape, int) else len(shape)


def _embedding(call: Call) -> Any:
    if call.kwargs.get("max_norm") or call.kwargs.get("scale_grad_by_freq"):
        return NotImplemented
    return _on_features(lambda _: 0, call)


def _one_hot(call: Call) -> Any:
    return _on_features(lambda _: 0, call) if call.argument(1, "num_classes", -1) > 0 else NotImplemented


def _dims_of(call: Call, position: int, default: int | None) -> list[int] | None:
    given = call.argument(position, "dims" if "dims" in call.kwargs else "dim", call.kwargs.get("axis", default))
    dims = list(given) if isinstance(given, list | tuple) else [given]
    return [dim % call.shard.dim() for dim in dims] if dims and all(type(dim) is int for dim in dims) else None


def _along(position: int, default: int | None, call: Call) -> Any:
    """It works along the dims at `position` of its arguments, and may drop them."""
    dims = _dims_of(call, position, default)
    if not call.acts_on_shard or dims is None or call.tokens.dim in dims:
        return NotImplemented
    result = call.on_local()
    first = result if isinstance(result, torch.Tensor) else result[0]
    num_dropped = sum(dim < call.tokens.dim for dim in dims) if first.dim() < call.shard.dim() else 0
    return call.wrap(result, call.tokens.at(call.tokens.dim - num_dropped))


def _extreme(call: Call) -> Any:
    return _pointwise(call) if isinstance(call.argument(1, "other"), torch.Tensor) else _along(1, None, call)


def _flip(call: Call) -> Any:
    return _along(1, None, call) if len(call.args) <= 2 else NotImplemented  # it also takes its dims one by one


def _sum(call: Call) -> Any:
    """Over the tokens, only each rank's sum travels."""
    shard, tokens = call.shard, call.tokens
    if (result := _along(1, None, call)) is not NotImplemented or not call.acts_on_shard:
        return result
    if not shard.is_floating_point() or not call.kwargs.keys() <= {"dim", "keepdim"}:
        return NotImplemented
    wide = torch.promote_types(shard.dtype, torch.float32)
    dims = list(range(shard.dim())) if call.argument(1, "dim") is None else _dims_of(call, 1, None)
    if dims is None:
        return NotImplemented
    own = shard.local.sum(dims, keepdim=True, dtype=wide)
    sums = shard.like(own, TokenLayout(tokens.dim, (1,) * len(tokens.sizes))).whole(call.name)
    total = sums.sum(dims, keepdim=bool(call.argument(2, "keepdim")))
    if call.name == "mean":
        total = total / (shard.numel() // total.numel())
    # Autocast widens a sum on some devices.
    return total.to(call.func(shard.local.new_zeros(1)).dtype)


def _indexed(position: int, call: Call) -> Any:
    """`gather` and `scatter`, whose operands all have the tokens in one dim."""
    tokens, dims = call.tokens, _dims_of(call, position, None)
    tensors = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Tensor)]
    is_alike = all(x.dim() == call.shard.dim() and x.shape[tokens.dim] == tokens.length for x in tensors)
    return _pointwise(call) if is_alike and dims is not None and tokens.dim not in dims else NotImplemented


def _matmul(call: Call) -> Any:
    if len(call.args) != 2 or call.args[0] is not call.shard or call.args[1].dim() < 2:
        return NotImplemented
    left, right = call.args
    from_end = call.tokens.dim - left.dim()
    if from_end == -1:
        return NotImplemented
    right = call.aligned(right, from_end) if from_end < -2 else call.shared(right)  # each query meets all the keys
    result = call.func(left.local, right)
    return left.like(result, call.tokens.at(result.dim() + from_end))


def _einsum(call: Call) -> Any:
    equation, *operands = call.args
    if (
        not isinstance(equation, str)
        or "." in equation
        or "->" not in equation
        or isinstance(operands[0], list | tuple)
    ):
        return NotImplemented
    inputs, output = equation.replace(" ", "").split("->")
    terms = inputs.split(",")
    letter = next(term for term, x in zip(terms, operands, strict=True) if x is call.shard)[call.tokens.dim]
    if letter not in output or any(term.count(letter) > 1 for term in terms):
        return NotImplemented
    parts = []
    for term, x in zip(terms, operands, strict=True):
        parts.append(call.aligned(x, term.find(letter) - len(term)))  # with no such letter, a dim that it lacks
    return call.shard.like(torch.einsum(equation, *parts), call.tokens.at(output.index(letter)))


def _cross_entropy(call: Call) -> Any:
    logits, target = call.args[:2]
    options = call.kwargs
    is_plain = all(options.get(key) is None for key in ("weight", "size_average", "reduce"))
    if logits is not call.shard or logits.dim() != 2 or call.tokens.dim or target.dim() != 1 or not is_plain:
        return NotImplemented
    own = call.func(logits.local, logits.own_part(target, 0), **options | {"reduction": "none"})
    losses = logits.like(own)
    if options["reduction"] == "none":
        return losses
    return losses.sum() / (target != options["ignore_index"]).sum() if options["reduction"] == "mean" else losses.sum()


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_CHANGING_SHAPE = (views.reshape, views.permute)
_RULES: dict[str, Rule] = {
    **_each("elu celu selu leaky_relu mish relu6 hardtanh hardswish hardsigmoid softsign pos", _pointwise),
    **_each("logsigmoid log_sigmoid polar real imag special_expit", _pointwise),
    **_each("to type type_as cpu cuda zeros_like ones_like empty_like full_like", _convert),
    **_each("new_zeros new_ones new_empty new_full new_tensor", _new),
    **_each("dropout uniform normal bernoulli exponential rand_like randn_like", _random),
    **_each("linear view_as_complex", partial(_on_features, lambda _: 1)),
    **_each("view_as_real", partial(_on_features, lambda _: 0)),
    **_each("layer_norm rms_norm", partial(_on_features, _normalized_dims)),
    **_each("softmax log_softmax cumsum cumprod select narrow index_select logsumexp", partial(_along, 1, None)),
    **_each("var std var_mean amax amin argmax argmin any all prod", partial(_along, 1, None)),
    **_each("norm linalg_norm linalg_vector_norm roll repeat_interleave", partial(_along, 2, None)),
    **_each("sort argsort glu", partial(_along, 1, -1)),
    **_each("chunk split split_with_sizes tensor_split", partial(_along, 2, 0)),
    **_each("max min", _extreme),
    "flip": _flip,
    "unbind": partial(_along, 1, 0),
    "topk": partial(_along, 2, -1),
    "normalize": partial(_along, 2, 1),
    **_each("sum mean", _sum),
    **_each("gather scatter scatter_add", partial(_indexed, 1)),
    "take_along_dim": partial(_indexed, 2),
    **_each("matmul mm bmm", _matmul),
    "einsum": _einsum,
    "embedding": _embedding,
    "one_hot": _one_hot,
    "cross_entropy": _cross_entropy,
    **_each("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", views.reshape),
    **_each("transpose permute movedim swapaxes t T mT", views.permute),
    **_each("expand expand_as broadcast_to", views.expand),
    **_each("cat concat concatenate stack", views.join),
    "contiguous": views.contiguous,
    "repeat": views.repeat,
    "pad": views.pad,
    "getitem": views.getitem,
    "setitem": views.setitem,
}
