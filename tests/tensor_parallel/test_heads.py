import itertools

import pytest

from colo_plugin.tensor_parallel.heads import share_heads


def covered(spans):
    return [index for start, stop in spans for index in range(start, stop)]


def test_nine_heads_split_by_whole_kv_groups():
    assert [(share.num_local_heads, share.num_local_kv_heads) for share in share_heads(9, 3, 2)] == [(6, 2), (3, 1)]


def test_fewer_heads_than_ranks_cannot_be_shared():
    assert share_heads(3, 1, 4) is None


@pytest.mark.parametrize("role", ["qkv", "grouped_qkv"])
def test_every_rank_gets_its_queries_and_exactly_their_keys_and_values(role):
    for kv_heads, group, tp in itertools.product(range(1, 9), range(1, 7), range(1, 17)):
        heads = kv_heads * group
        if tp > heads:
            continue
        rows = [("q", i) for i in range(heads)] + [(kind, i) for kind in "kv" for i in range(kv_heads)]
        if role == "grouped_qkv":
            rows.sort(key=lambda row: row[1] // group if row[0] == "q" else row[1])
        queries = []
        for share in share_heads(heads, kv_heads, tp):
            mine = [rows[index] for index in covered(share.spans(role, len(rows)))]
            own = [index for kind, index in mine if kind == "q"]
            assert own
            assert {row for row in mine if row[0] != "q"} == {(kind, i // group) for kind in "kv" for i in own}
            queries += own
        assert queries == list(range(heads))
