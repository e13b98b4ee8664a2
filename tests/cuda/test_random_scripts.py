import pytest

from tests.cuda.gpus import on_gpus
from tests.params.random_scripts import check_seeds

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("num_ranks", "seeds"), [(1, [2026]), (2, [2020])])
def test_a_random_script_ends_with_stocks_weights_on_gpus(num_ranks, seeds):
    on_gpus(num_ranks, check_seeds, seeds, num_ranks, False)
