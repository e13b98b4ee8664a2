import pytest

from tests.compiled.jobs import EQUAL_ROWS, RECOMPUTE, assert_all_compiled, assert_compiled_like_stock
from tests.cuda.gpus import require_gpus
from tests.cuda.jobs import FP32_SLACK, GpuJob


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin",
    [dict(zero_stage=3, placement="cpu"), dict(tp_degree=2, sequence_parallel=True)],
    ids=["offloaded-zero3", "sequence"],
)
def test_compiled_layers_train_like_stock(plugin):
    require_gpus(2)
    job = GpuJob(rows=EQUAL_ROWS, args=RECOMPUTE)
    reports = assert_compiled_like_stock(job, 2, FP32_SLACK, args=dict(torch_compile=True), **plugin)
    assert_all_compiled(reports, most_graphs=1)
