"""Combines the gradients of whatever several tensor-parallel ranks hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

import torch

from colo_plugin.params.parameter import ManagedParam
from colo_plugin.tensor.layout import Shard, Spans, overlaps, span_length


@lru_cache(maxsize=256)
def shared_spans(split: Shard) -> Spans:
    counts = Counter(span for spans in split.spans or () for span in spans)
    return tuple(span for span, count in counts.items() if count > 1)


def is_shared_over_tp(param: ManagedParam) -> bool:
    """Whether several tp ranks hold some of its elements. All the ranks answer alike."""
    split = param.spec.split
    return param.context.tp.size > 1 and (split is None or bool(shared_spans(split)))


def sum_over_tp(grads: Mapping[ManagedParam, torch.Tensor]) -> None:
    """Sum partial gradients and shared KV heads. Average the other replicas, so no kernel's rounding parts them."""
    tp = next(iter(grads)).context.tp
    messages: list[torch.Tensor] = []
    returns: list[tuple[torch.Tensor, int, slice | None, float]] = []
    for param, grad in grads.items():
        split = param.spec.split
        if split is None:
            returns.append((grad, len(messages), None, 1.0 if param.is_partial else 1 / tp.size))
            messages.append(grad)
        else:
            assert split.spans is not None
            shared = shared_spans(split)
            rows = grad.movedim(split.dim, 0)
            message = rows.new_zeros(span_length(shared), *rows.shape[1:])
            for here, there in overlaps(split.spans[tp.index], shared):
                message[there] = rows[here]
                returns.append((rows[here], len(messages), there, 1.0))
            messages.append(message)
    flat = torch.cat([message.flatten() for message in messages])
    tp.all_reduce(flat).wait()
    sums = [part.view_as(m) for part, m in zip(flat.split([m.numel() for m in messages]), messages, strict=True)]
    for target, index, place, scale in returns:
        total = sums[index] if place is None else sums[index][place]
        target.copy_(total if scale == 1 else total * scale)
