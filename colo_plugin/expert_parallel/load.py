"""Counts the rows that each expert gets in training, from sizes that the host has anyway."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from colo_plugin.tensor.layout import even_spans

Counts = dict[str, list[int]]  # by the name of an experts module, the rows of each expert


class ExpertLoad:
    """Of this rank's expert-parallel group."""

    def __init__(self) -> None:
        self.recent: Counts = {}  # since the last log
        self.total: Counts = {}

    def add(self, name: str, rows: Sequence[int]) -> None:
        _add(self.recent, name, rows)
        _add(self.total, name, rows)

    def take_recent(self) -> Counts:
        recent, self.recent = self.recent, {}
        return recent


def _add(counts: Counts, name: str, rows: Sequence[int]) -> None:
    counts[name] = [old + new for old, new in zip(counts.get(name, [0] * len(rows)), rows, strict=True)]


def merge(groups: Iterable[Mapping[str, Sequence[int]]]) -> Counts:
    merged: Counts = {}
    for counts in groups:
        for name, rows in counts.items():
            _add(merged, name, rows)
    return merged


def rows_by_rank(rows: Sequence[int], ep: int) -> list[int]:
    return [sum(rows[start:stop]) for start, stop in even_spans(len(rows), ep)]


def summarize(counts: Counts, ep: int) -> dict[str, float]:
    """The busiest expert's and the busiest rank's rows over the mean, in the worst layer, and the unused share."""
    layers = [rows for rows in counts.values() if any(rows)]
    if not layers:
        return {}
    return {
        "expert_imbalance": round(max(map(_imbalance, layers)), 3),
        "expert_rank_imbalance": round(max(_imbalance(rows_by_rank(rows, ep)) for rows in layers), 3),
        "experts_unused": round(sum(rows.count(0) for rows in layers) / sum(map(len, layers)), 4),
    }


def _imbalance(rows: Sequence[int]) -> float:
    return max(rows) * len(rows) / sum(rows)
