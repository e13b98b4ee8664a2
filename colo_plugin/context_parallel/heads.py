"""Which heads each cp rank attends with. Pure arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from colo_plugin.tensor.layout import even_spans


class Heads(NamedTuple):
    """One rank's query heads, and the KV heads that they read. Neighbours may share one of those."""

    queries: range
    kv: range
    group_size: int  # query heads for each KV head

    @property
    def kv_of_each_query(self) -> list[int] | None:
        """Among this rank's KV heads. `None` if each serves equally many, as grouped-query kernels need."""
        found = [head // self.group_size - self.kv.start for head in self.queries]
        return found if len({found.count(head) for head in found}) > 1 else None


def deal_heads(num_heads: int, num_kv_heads: int, num_ranks: int) -> list[Heads]:
    """As evenly as can be. Ranks beyond the number of heads get none."""
    size = num_heads // num_kv_heads
    return [
        Heads(range(start, stop), range(start // size, -(-stop // size)), size)
        for start, stop in even_spans(num_heads, num_ranks)
    ]
