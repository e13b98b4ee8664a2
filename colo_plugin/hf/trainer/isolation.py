"""Refuses a job in which packed documents would see each other, although their rows say that they must not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from colo_plugin.config import ISOLATED_DOCUMENTS

_LENGTH = 4
_SECOND_DOCUMENT = [*range(30, 30 + _LENGTH)]
# Of the effect that a document has on the next when nothing parts them. A mask leaves none at all, but experts round
# by who shares their batch.
_TOLERANCE = 1e-5
_TOLERANCE_WITH_EXPERTS = 1e-3
_TOLERANCE_WITH_HALF_PRECISION_EXPERTS = 0.1


def isolation_problems(trainer: Any, loader: Any) -> Iterator[str]:
    """Every rank calls it, with a prepared model. The trial rows take the same way to the model as the real ones."""
    if not _asks_for_isolation(trainer.train_dataset):
        return
    dataset = loader.dataset
    row = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]

    def batch_of(first_token: int, positions: list[int]) -> Any:
        ids = [*range(first_token, first_token + _LENGTH), *_SECOND_DOCUMENT]
        trial = {"input_ids": ids, "labels": ids, "position_ids": positions}
        cut = {name: value[: len(ids)] if isinstance(value, list) else value for name, value in row.items()}
        rows = [{name: trial.get(name, value) for name, value in cut.items()}]
        return trainer._prepare_inputs(loader.collate_fn(rows * min(trainer.args.per_device_train_batch_size, 2)))

    def logits_of(batch: Any) -> torch.Tensor:
        ids = batch["input_ids"]
        logits = trainer.model(**{name: value for name, value in batch.items() if name != "labels"}).logits
        return logits[torch.isin(ids, ids.new_tensor(_SECOND_DOCUMENT))].float()

    def effect(positions: list[int]) -> float:
        return float((logits_of(batch_of(10, positions)) - logits_of(batch_of(20, positions))).norm())

    restarting = [*range(_LENGTH)] * 2
    if "position_ids" not in batch_of(10, restarting):
        yield (
            "--isolate_documents: position_ids do not reach the model, since it does not take them or the trainer or "
            "collator drops them. Use the plain Trainer with colo_plugin.data.Collator, or remove the flag."
        )
        return
    trainer.model.eval()
    with torch.no_grad():
        leaks = effect(restarting) > _tolerance(trainer) * effect([*range(2 * _LENGTH)])
    trainer.model.train()
    if trainer.colo.ensure_mesh().world.any(leaks, "whether packed documents see each other"):
        yield (
            "--isolate_documents: a document would still see the one before it in its row. A collator that adds an "
            "attention mask causes that, and so do recurrent and convolutional layers, and flash attention with "
            "several rows in a batch. Use colo_plugin.data.Collator, with sdpa or one row a batch, or remove the flag."
        )


def _asks_for_isolation(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return _asks_for_isolation(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return any(map(_asks_for_isolation, dataset.datasets))
    return ISOLATED_DOCUMENTS in str(getattr(getattr(dataset, "info", None), "description", ""))


def _tolerance(trainer: Any) -> float:
    modules = dict(trainer.model.named_modules())
    has_experts = any(name.endswith("experts") for name in modules)
    # Such a layer mixes neighbouring tokens, and its leak may be smaller than the experts' rounding.
    has_convolutions = any(isinstance(module, nn.Conv1d) and module.groups > 1 for module in modules.values())
    if has_convolutions or not has_experts:
        return _TOLERANCE
    args = trainer.args
    is_half = args.bf16 or args.fp16 or any(weight.itemsize < 4 for weight in trainer.model.parameters())
    return _TOLERANCE_WITH_HALF_PRECISION_EXPERTS if is_half else _TOLERANCE_WITH_EXPERTS
