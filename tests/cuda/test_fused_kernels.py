"""The compiled kernels train on GPUs what the stock Trainer trains. The other tests run their functions uncompiled."""

import pytest
from torch._dynamo.utils import counters
from transformers import Trainer

from colo_plugin.ops.compiled import Kernel
from tests.cuda.jobs import GpuJob, check
from tests.kernels import with_varied_norms
from tests.oracle import Oracle
from tests.zero.jobs import RECOMPUTE

pytestmark = pytest.mark.cuda


class CompilingTrainer(Trainer):
    def train(self, **options):
        Kernel.compiles = True
        result = super().train(**options)
        assert Kernel.compiles, "the compiler failed"
        assert not hasattr(self, "colo") or 9 <= counters["stats"]["unique_graphs"] <= 14
        return result


JOB = GpuJob(args=RECOMPUTE | dict(max_steps=2), edit=with_varied_norms, trainer=CompilingTrainer)


def test_compiled_kernels_with_recomputation_and_offloaded_weights():
    check(Oracle(JOB), 1, placement="cpu", fused_kernels=True)
