"""On a GPU, the first `model.train()` after `from_pretrained` gives some layers a kernel that takes data pointers."""

from dataclasses import replace

import pytest
import transformers
from packaging.version import Version

from tests.cuda import hub_kernels
from tests.cuda.jobs import SHALLOW, GpuJob, check
from tests.oracle import Oracle
from tests.ranks import on_ranks

HAS_KERNELS = hub_kernels.layers and Version(transformers.__version__).release >= (5, 27)
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not HAS_KERNELS, reason="needs transformers 5.27, which turns hub kernels on, and `kernels`"),
]

UNTIED = SHALLOW | dict(tie_word_embeddings=False)
LFM2 = SHALLOW | dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
QWEN3_5 = UNTIED | dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=16,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    initializer_range=0.2,
)


def assert_kernels_ran(trainer):
    assert hub_kernels.calls, "transformers swapped in no kernel, so the test shows nothing"


def pretrained(folder, family, config):
    job = GpuJob(family, config, args=dict(max_steps=2), after=assert_kernels_ran)
    on_ranks(1, lambda: job.model().save_pretrained(folder))
    return Oracle(replace(job, pretrained=folder))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return pretrained(tmp_path_factory.mktemp("llama"), "llama", UNTIED)


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    return pretrained(tmp_path_factory.mktemp("lfm2"), "lfm2", LFM2)


def test_llama_under_tensor_parallelism(llama):
    check(llama, 2, tp_degree=2)


def test_llama_offloaded(llama):
    check(llama, 1, placement="cpu")


def test_an_untied_llama_in_a_pipeline(llama):
    check(llama, 2, pp_degree=2)


def test_lfm2_under_zero3(lfm2):
    check(lfm2, 2, zero_stage=3)


def test_lfm2_offloaded(lfm2):
    check(lfm2, 1, placement="cpu")


def test_qwen3_5_under_sequence_parallelism(tmp_path):
    check(pretrained(tmp_path, "qwen3_5_text", QWEN3_5), 2, slack=10, tp_degree=2, sequence_parallel=True)
