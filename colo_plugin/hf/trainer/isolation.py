"""Refuses a model in which packed documents would see each other although their positions restart."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

_LENGTH = 4
# Of the effect that a document has on the next when nothing parts them. Experts round by who shares their batch.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.1


def isolation_problems(trainer: Any) -> Iterator[str]:
    """Every rank calls it, with a prepared model."""
    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    if "position_ids" not in columns or not hasattr(trainer.data_collator, "_colo_isolates_documents"):
        return
    model = trainer.model
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # The Trainer drops a column that the signature does not name.
    is_dropped = trainer.args.remove_unused_columns and "position_ids" not in inspect.signature(base.forward).parameters
    if is_dropped or _leaks(trainer):
        yield (
            f"--isolate_documents: in {type(base).__name__}, a document would still see the one before it in its row. "
            "Recurrent and convolutional layers do that, and so may flash attention with several rows in a batch. "
            "Use attn_implementation='sdpa' or a batch of one row, or remove the flag."
        )


def _leaks(trainer: Any) -> bool:
    model = trainer.model
    num_rows = min(trainer.args.per_device_train_batch_size, 2)
    restarting = [*range(_LENGTH)] * 2

    def logits_after(first_token: int, positions: list[int]) -> torch.Tensor:
        ids = [*range(first_token, first_token + _LENGTH), *range(30, 30 + _LENGTH)]
        batch = trainer.data_collator([{"input_ids": ids, "position_ids": positions}] * num_rows)
        del batch["labels"]
        return model(**trainer._prepare_inputs(batch)).logits[:, _LENGTH:].float()

    def effect(positions: list[int]) -> float:
        return float((logits_after(10, positions) - logits_after(20, positions)).norm())

    model.eval()
    with torch.no_grad():
        parted = effect(restarting)
        joined = effect([*range(2 * _LENGTH)])
    model.train()
    is_half = trainer.args.bf16 or trainer.args.fp16 or any(weight.itemsize < 4 for weight in model.parameters())
    leaks = parted > joined * (_HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE)
    return trainer.colo.ensure_mesh().world.any(leaks, "whether packed documents see each other")
