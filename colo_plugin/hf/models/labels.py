"""Counts a batch's labels as its forward pass starts, so that the loss can skip the other tokens and not stall."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.loss import loss_utils

from colo_plugin.ops.logits import with_most_labels
from colo_plugin.params.patches import Patches

_IGNORED = -100
# These shift and flatten the labels, and add none.
_STOCK_LOSSES = (loss_utils.ForCausalLMLoss, loss_utils.ForMaskedLMLoss)


class _Count:
    """A GPU's count travels to the host ahead of the forward pass's kernels."""

    def __init__(self, labels: torch.Tensor) -> None:
        self.labels = labels
        self.version = labels._version
        self.total = (labels != _IGNORED).sum().to("cpu", non_blocking=True)
        self.arrival = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    def is_of(self, labels: Any) -> bool:
        return labels is self.labels and labels._version == self.version

    def read(self) -> int:
        if self.arrival and not self.arrival.query():
            self.arrival.synchronize()  # the GPU still has the whole forward pass to do
        return int(self.total)


def count_labels_early(root: nn.Module, scorer: Any, patches: Patches) -> None:
    """`scorer` is the transformers model within `root`. peft does not call it through `_call_impl`."""
    for module in dict.fromkeys((root, scorer)):
        patches.wrap(module, "_call_impl", partial(_call, scorer))


def _call(scorer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    labels = _target(kwargs.get("labels"), kwargs)
    if type(labels) is not torch.Tensor or labels.is_inference() or not (loss := _stock_loss(scorer)):
        return call(*args, **kwargs)
    with Patches() as patches:
        patches.set(scorer, "_loss_function", partial(_bounded_loss, loss, _Count(labels)))
        return call(*args, **kwargs)


def _target(labels: Any, options: dict[str, Any]) -> Any:
    return labels if options.get("shift_labels") is None else options["shift_labels"]


def _stock_loss(scorer: Any) -> Callable[..., Any] | None:
    """Reading `loss_function` would warn about a model that has no `loss_type`, and may never use it."""
    default = loss_utils.LOSS_MAPPING.get(getattr(scorer, "loss_type", ""), loss_utils.ForCausalLMLoss)
    loss = getattr(scorer, "_loss_function", default)
    return loss if loss in _STOCK_LOSSES else None


def _bounded_loss(
    loss: Callable[..., Any], count: _Count, /, logits: Any, labels: Any, *args: Any, **kwargs: Any
) -> Any:
    target = _target(labels, kwargs) if loss is loss_utils.ForCausalLMLoss else labels
    if count.is_of(target) and len(args) <= 2 and kwargs.get("ignore_index", _IGNORED) == _IGNORED:
        logits = with_most_labels(logits, count.read)
    return loss(logits, labels, *args, **kwargs)
