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


def sum_over_tp(grads: Mapping[ManagedParam, torch.Tensor]) -> None:
    """Sum partial gradients and shared KV heads. Average the other replicas, so no kernel's rounding parts them."""
    tp = next(iter(grads)).context.tp
    if tp.size == 1:
        return
    messages: list[torch.Tensor] = []
    returns = []
    for param, grad in grads.items():
        split = param.spec.split
        if split is None:
            returns.append((grad, len(messages), slice(None), 1.0 if param.is_partial else 1 / tp.size))
            messages.append(grad)
        elif shared := shared_spans(split):
            assert split.spans is not None
            rows = grad.movedim(split.dim, 0)
            message = rows.new_zeros(span_length(shared), *rows.shape[1:])
            for here, there in overlaps(split.spans[tp.index], shared):
                message[there] = rows[here]
                returns.append((rows[here], len(messages), there, 1.0))
            messages.append(message)
    if messages:
        flat = torch.cat([message.flatten() for message in messages])
        tp.all_reduce(flat).wait()
        sums = [part.view(m.shape) for part, m in zip(flat.split([m.numel() for m in messages]), messages, strict=True)]
        for target, index, place, scale in returns:
            target.copy_((sums[index][place] if target.dim() else sums[index]) * scale)
