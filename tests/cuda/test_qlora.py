import pytest
import torch

from tests.cuda import hub_kernels
from tests.cuda.gpus import on_gpus, virtual_gpu
from tests.cuda.jobs import check
from tests.four_bit import NF4, FourBitJob
from tests.oracle import Oracle
from tests.zero.jobs import RECOMPUTE

pytestmark = pytest.mark.cuda


class GpuFourBitJob(FourBitJob):
    def launch(self, num_ranks, function, *args):
        assert self.base
        return on_gpus(num_ranks, function, *args)

    def model(self):
        if virtual_gpu:
            virtual_gpu.four_bit.install()
        hub_kernels.use_stand_ins()  # stock loads it onto the GPU, also to read its first weights
        return super().model()


ON_GPU = dict(use_cpu=False) | RECOMPUTE
FLOAT32 = Oracle(GpuFourBitJob(args=ON_GPU))


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        pytest.param(1, {}, marks=pytest.mark.slow),
        (1, dict(placement="cpu")),
        (2, dict(zero_stage=3)),
        pytest.param(2, dict(tp_degree=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_qlora_trains_like_stock(num_ranks, plugin):
    check(FLOAT32, num_ranks, **plugin)


@pytest.mark.slow
def test_qlora_in_bfloat16():
    quantization = NF4 | dict(bnb_4bit_compute_dtype=torch.bfloat16)
    job = GpuFourBitJob(args=ON_GPU | dict(bf16=True), dtype=torch.bfloat16, quantization=quantization)
    check(Oracle(job), 1, slack=100, placement="cpu")
