"""On a GPU, recomputation runs on autograd's own thread, and must still find how its forward pass ran."""

import pytest

from tests.cuda.jobs import GpuJob, check
from tests.hf.test_expert_lora import QWEN, lora
from tests.oracle import Oracle
from tests.tensor_parallel.test_hooks import watching

pytestmark = pytest.mark.cuda


def test_hooks_and_lora_on_experts_with_recomputation():
    job = GpuJob(
        "qwen3_moe",
        QWEN | dict(num_hidden_layers=1),
        args=dict(
            gradient_checkpointing=True, max_steps=1, per_device_train_batch_size=8, gradient_accumulation_steps=1
        ),
        edit=lora(target_modules="all-linear"),
        trainer=watching("q_norm"),
    )
    check(Oracle(job), 2, tp_degree=2, sequence_parallel=True)
