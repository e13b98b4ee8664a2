"""The loaders' result, and how it is shown."""

from itertools import groupby
from typing import Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from .encoder import IGNORED
from .report import Report


class Splits:
    """`train` and `eval` data sets, and `sample_prompts`: token ids of a few held-out prompts."""

    def __init__(
        self, train: pa.Table, held: pa.Table, sample_prompts: list[list[int]], report: Report, tokenizer: Any
    ) -> None:
        self._tables, self._report, self._tokenizer = {"train": train, "eval": held}, report, tokenizer
        preferences = "chosen" in train.column_names
        self._sequences = {"": ", chosen", "rejected_": ", rejected"} if preferences else {"": ""}
        columns = ["prompt", "chosen", "rejected"] if preferences else ["input_ids", "labels"]
        # Without a fingerprint, `datasets` copies the whole table to hash it.
        self.train: Dataset = Dataset(train.select(columns), fingerprint=uuid4().hex)
        self.eval: Dataset = Dataset(held.select(columns), fingerprint=uuid4().hex)
        self.sample_prompts = sample_prompts

    def summary(self) -> str:
        """Rows and tokens kept, then what was dropped, truncated or assumed, by cause."""
        lines = []
        for name, table in self._tables.items():
            chunks = [chunk for prefix in self._sequences for chunk in table[f"{prefix}labels"].chunks]
            total = sum(len(chunk.flatten()) for chunk in chunks)
            trained = sum(pc.not_equal(chunk.flatten(), IGNORED).true_count for chunk in chunks)
            longest = max(pc.max(chunk.value_lengths()).as_py() or 0 for chunk in chunks)
            lines.append(f"{name}: {len(table):,} rows, {total:,} tokens, {trained:,} trained, longest {longest:,}")
        return "\n".join(lines + self._report.lines())

    def preview(self, n: int = 3) -> str:
        """The first training rows as the model sees them, with the trained parts in [[double brackets]]."""
        blocks = []
        for number, row in enumerate(self._tables["train"].slice(0, n).to_pylist(), 1):
            for prefix, title in self._sequences.items():
                ids, text = row[f"{prefix}input_ids"], ""
                for trained, run in groupby(zip(ids, row[f"{prefix}labels"], strict=True), lambda t: t[1] != IGNORED):
                    piece = self._tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
                    text += f"[[{piece}]]" if trained else piece
                blocks.append(f"--- row {number}{title}: {len(ids)} tokens, trained on [[this]] ---\n{text}")
        return "\n".join(blocks)
