"""Split rows train on GPUs what the stock Trainer trains on one."""

import pytest

from colo_plugin.hf.models import attention
from tests.cuda.jobs import PLAIN, RECOMPUTING, check

pytestmark = pytest.mark.cuda


def test_masks_in_tiles_under_zero3(monkeypatch):
    monkeypatch.setattr(attention, "LARGEST_DENSE_MASK", 64)
    check(PLAIN, 2, cp_degree=2, zero_stage=3)


def test_with_tensor_parallelism_and_offloaded_weights():
    check(RECOMPUTING, 4, cp_degree=2, tp_degree=2, zero_stage=3, placement="cpu")


def test_with_a_pipeline():
    check(PLAIN, 4, cp_degree=2, pp_degree=2)
