import pytest

from tests.params.random_scripts import check_seeds
from tests.ranks import on_ranks


@pytest.mark.parametrize(("num_ranks", "num_seeds"), [(1, 4), (2, 14), (4, 5)])
def test_a_random_script_ends_with_stocks_weights_or_a_named_refusal(num_ranks, num_seeds):
    first = 1000 * num_ranks
    on_ranks(num_ranks, check_seeds, range(first, first + num_seeds), num_ranks)
