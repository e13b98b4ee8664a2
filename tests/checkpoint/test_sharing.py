"""Which rank writes, sends and verifies what."""

import random
from collections import Counter

import pytest

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.sharing import choose_writers, deal, split_into_files, transfers


def random_sizes(count):
    draw = random.Random(count)
    return {f"tensor-{number}": draw.choice([0, 1, 40, 100]) for number in range(count)}


@pytest.mark.parametrize(("count", "num_ranks"), [(0, 2), (3, 8), (300, 1), (300, 7), (5000, 1024)])
def test_every_tensor_is_in_one_file_and_the_ranks_write_equal_shares(count, num_ranks):
    sizes = random_sizes(count)
    files = split_into_files(sizes, 10**9, num_ranks)
    assert [name for file in files for name in file] == list(sizes) and len(files) <= num_ranks
    file_sizes = [sum(map(sizes.get, file)) for file in files]
    loads = Counter()
    for rank, size in zip(choose_writers(file_sizes, [{}] * len(files), num_ranks), file_sizes, strict=True):
        loads[rank] += size
    assert max(loads.values()) <= sum(sizes.values()) / num_ranks + 100


def test_only_a_single_tensor_passes_the_size_limit():
    assert split_into_files(dict(a=3, b=3, c=9, d=1), 6) == [["a", "b"], ["c"], ["d"]]


def test_a_pipeline_stage_writes_the_file_that_it_stores():
    assert choose_writers([10, 11, 9], [{2: 10}, {1: 8, 0: 3}, {0: 9}], 3) == [2, 1, 0]


def test_a_rank_takes_its_own_piece_and_the_others_from_the_nearest_replica():
    first, second = Extent((((0, 4),),), 0, 2), Extent((((0, 4),),), 2, 4)
    holders = {"weight": {first: [0, 2], second: [1, 3]}}
    found = [(each.extent, each.source, each.target) for each in transfers(holders, [[], [], [], ["weight"]])]
    assert found == [(first, 2, 3), (second, 3, 3)]


def test_each_file_is_verified_by_one_rank_and_all_read_as_much():
    sizes = random_sizes(300)
    shares = deal(sizes, 16)
    assert sorted(name for share in shares for name in share) == sorted(sizes)
    loads = [sum(map(sizes.get, share)) for share in shares]
    assert max(loads) - min(loads) <= 100
