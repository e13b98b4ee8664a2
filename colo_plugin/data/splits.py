"""The loaders' result, and how it is shown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from datasets import Dataset

from .report import Report
from .tokenized import IGNORED
from .totals import Totals


@dataclass(frozen=True)
class Split:
    rows: Any  # what a trainer is given
    stored: Iterable[dict[str, Any]]  # the same rows, with the tokens that a preference row has only for the preview
    about: str

    @classmethod
    def of_dataset(cls, stored: Dataset, about: str) -> Split:
        is_preferences = "chosen" in stored.column_names
        rows = stored.select_columns(["prompt", "chosen", "rejected"]) if is_preferences else stored
        return cls(rows, stored, about)

    @classmethod
    def of_file(cls, path: Path, about: str) -> Split:
        return cls.of_dataset(Dataset.from_file(str(path)), about)

    @classmethod
    def of_table(cls, table: pa.Table) -> Split:
        totals = Totals()
        for batch in table.to_batches():
            totals.add(batch)
        # Without a fingerprint, `datasets` copies the whole table to hash it.
        return cls.of_dataset(Dataset(table, fingerprint=uuid4().hex), str(totals))


class Splits:
    """`train` and `eval` data sets, and `sample_prompts`: token ids of a few held-out prompts."""

    def __init__(
        self,
        train: Split | pa.Table,
        held: Split | pa.Table,
        sample_prompts: list[list[int]],
        report: Report,
        tokenizer: Any,
    ) -> None:
        self._train = train if isinstance(train, Split) else Split.of_table(train)
        self._held = held if isinstance(held, Split) else Split.of_table(held)
        self._report = report
        self._tokenizer = tokenizer
        self.train: Any = self._train.rows
        self.eval: Dataset = self._held.rows
        self.sample_prompts = sample_prompts

    def summary(self) -> str:
        """Rows and tokens kept, then what was dropped, truncated or assumed, by cause."""
        return "\n".join([f"train: {self._train.about}", f"eval: {self._held.about}", *self._report.lines()])

    def preview(self, n: int = 3) -> str:
        """The first training rows as the model sees them, with the trained parts in [[double brackets]]."""
        blocks = []
        for number, row in enumerate(islice(self._train.stored, n), 1):
            sequences = {"": ", chosen", "rejected_": ", rejected"} if "chosen" in row else {"": ""}
            for prefix, title in sequences.items():
                ids, text = row[f"{prefix}input_ids"], ""
                for trained, run in groupby(zip(ids, row[f"{prefix}labels"], strict=True), lambda t: t[1] != IGNORED):
                    piece = self._tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
                    text += f"[[{piece}]]" if trained else piece
                blocks.append(f"--- row {number}{title}: {len(ids)} tokens, trained on [[this]] ---\n{text}")
        return "\n".join(blocks)
