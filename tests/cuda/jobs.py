"""Training jobs on GPUs. The oracle is the stock Trainer on one GPU of the same kind."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.cuda.gpus import on_gpus, require_gpus
from tests.oracle import Oracle
from tests.training import DECODER, Job, assert_same_updates, train
from tests.zero.jobs import RECOMPUTE, predictions

# The virtual GPU's time goes by the number of kernels, so models are shallow.
SHALLOW = DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True)
# cuBLAS picks its order of summation by the shape, which sharding changes.
FP32_SLACK = 5


@dataclass
class GpuJob(Job):
    config: dict = field(default_factory=lambda: SHALLOW)
    pretrained: Path | None = None  # load the model from here, as users do

    def __post_init__(self):
        super().__post_init__()
        self.args = dict(use_cpu=False) | self.args

    def launch(self, num_ranks, function, *args):
        return on_gpus(num_ranks, function, *args)

    def model(self):
        if self.pretrained:
            return self.edit(AutoModelForCausalLM.from_pretrained(self.pretrained))
        return super().model()


PLAIN = Oracle(GpuJob(after=predictions))
RECOMPUTING = Oracle(GpuJob(args=RECOMPUTE, after=predictions))


def check(oracle, num_ranks, slack=FP32_SLACK, **plugin):
    """Compares the losses, the gradient norms, `job.after` and every parameter's update.

    Returns each rank's entry in the memory report.
    """
    require_gpus(num_ranks)
    result, want, start = oracle.run
    with tempfile.TemporaryDirectory() as folder:
        ranks, got = train(oracle.job, num_ranks, plugin, folder)
        report = json.loads((Path(folder) / "colo_memory.json").read_text())["ranks"]
    for rank in ranks:
        torch.testing.assert_close(rank, result, rtol=2e-4 * slack, atol=2e-5 * slack)
    assert_same_updates(start, got, want, 2e-3 * slack)
    assert [rank["device_kind"] for rank in report] == ["cuda"] * num_ranks
    return report
