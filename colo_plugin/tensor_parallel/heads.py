"""Which attention heads, and which rows of each projection, a rank owns."""

from __future__ import annotations

from dataclasses import dataclass

from colo_plugin.tensor.layout import Spans, even_spans


@dataclass(frozen=True)
class HeadShare:
    """One rank's query heads and KV heads, as (start, stop), out of `num_heads` and `num_kv_heads`."""

    queries: tuple[int, int]
    kv: tuple[int, int]
    num_heads: int
    num_kv_heads: int

    @property
    def num_local_heads(self) -> int:
        return self.queries[1] - self.queries[0]

    @property
    def num_local_kv_heads(self) -> int:
        return self.kv[1] - self.kv[0]

    def spans(self, role: str, length: int) -> Spans | None:
        """This rank's stretches of a projection's `length` features; `None` if they do not divide into heads."""
        heads, kv_heads = self.num_heads, self.num_kv_heads
        size, remainder = divmod(length, {"q": heads, "kv": kv_heads}.get(role, heads + 2 * kv_heads))
        (first, last), (first_kv, last_kv), group = self.queries, self.kv, heads // kv_heads
        if role == "q":
            blocks = [self.queries]
        elif role == "kv":
            blocks = [self.kv]
        elif role == "qkv":  # all queries, then all keys, then all values
            blocks = [self.queries, *((start + first_kv, start + last_kv) for start in (heads, heads + kv_heads))]
        elif self.num_local_heads == group * self.num_local_kv_heads:  # each group's queries, key and value in turn
            blocks = [(first_kv * (group + 2), last_kv * (group + 2))]
        else:
            blocks = [(first + 2 * first_kv, last + 2 * first_kv), (last_kv * (group + 2) - 2, last_kv * (group + 2))]
        return None if remainder else tuple((start * size, stop * size) for start, stop in blocks)


def share_heads(num_heads: int, num_kv_heads: int, tp: int) -> list[HeadShare] | None:
    """Whole KV groups, unevenly if need be. With more ranks than KV heads, several ranks share each."""
    if num_heads < tp or num_kv_heads < 1 or num_heads % num_kv_heads:
        return None
    group = num_heads // num_kv_heads
    if tp <= num_kv_heads:
        pairs = [((start * group, stop * group), (start, stop)) for start, stop in even_spans(num_kv_heads, tp)]
    else:
        pairs = [
            ((kv * group + start, kv * group + stop), (kv, kv + 1))
            for kv, (first_rank, last_rank) in enumerate(even_spans(tp, num_kv_heads))
            for start, stop in even_spans(group, last_rank - first_rank)
        ]
    return [HeadShare(queries, kv, num_heads, num_kv_heads) for queries, kv in pairs]
