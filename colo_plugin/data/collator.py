"""Pad rows into a batch."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .tokenized import IGNORED


class Collator:
    """Pads on the right. It masks by position, not by id, so an end token that is also the pad token is trained."""

    def __init__(self, tokenizer: Any) -> None:
        self.pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        ids = [torch.as_tensor(row["input_ids"], dtype=torch.long) for row in rows]
        labels = [torch.as_tensor(row.get("labels", row["input_ids"]), dtype=torch.long) for row in rows]
        batch = {
            "input_ids": pad_sequence(ids, batch_first=True, padding_value=self.pad_id),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }
        if "position_ids" not in rows[0]:
            return batch | {"attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)}
        # transformers finds packed documents only where there is no mask and no cache. Padding is one more document.
        width = max(map(len, ids))
        given = [torch.as_tensor(row["position_ids"], dtype=torch.long) for row in rows]
        positions = torch.stack([torch.cat([row, torch.arange(width - len(row))]) for row in given])
        return batch | {"position_ids": positions, "use_cache": False}
