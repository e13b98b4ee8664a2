"""Count a split's rows and tokens as it is written, so that a later run need not read it to tell them."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from .tokenized import IGNORED


@dataclass
class Totals:
    num_rows: int = 0
    num_tokens: int = 0
    num_trained: int = 0
    longest: int = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self.num_rows += len(batch)
        for labels in (batch[name] for name in batch.column_names if name.endswith("labels")):
            flat = labels.flatten()
            self.num_tokens += len(flat)
            self.num_trained += pc.not_equal(flat, IGNORED).true_count
            self.longest = max(self.longest, pc.max(labels.value_lengths()).as_py() or 0)

    def __str__(self) -> str:
        tokens = f"{self.num_tokens:,} tokens, {self.num_trained:,} trained"
        return f"{self.num_rows:,} rows, {tokens}, longest {self.longest:,}"
