"""A snapshot of GPU memory goes to pinned buffers, and races neither with the step before nor with the next."""

from dataclasses import replace

import pytest
from transformers import TrainerCallback

from colo_plugin.checkpoint.snapshot import Snapshot
from tests.checkpoint.test_async_save import EVERY_STEP, SlowDisk
from tests.cuda.gpus import require_gpus
from tests.cuda.jobs import FP32_SLACK, PLAIN
from tests.training import assert_same_updates, train

pytestmark = pytest.mark.cuda


class ChecksBuffers(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.buffers = []
        empty = Snapshot.empty
        Snapshot.empty = lambda *args: self.buffers.append(empty(*args)) or self.buffers[-1]

    def on_train_end(self, args, state, control, **_):
        buffers = [buffer for buffer in self.buffers if buffer.numel()]
        assert buffers and all(buffer.is_pinned() for buffer in buffers)
        assert len({buffer.data_ptr() for buffer in buffers}) * state.global_step == len(buffers)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"), [(1, dict(placement="cpu")), (2, dict(zero_stage=3))], ids=["offloaded", "zero-3"]
)
def test_a_run_resumes_from_a_checkpoint_that_was_written_during_the_next_step(num_ranks, plugin, tmp_path):
    require_gpus(num_ranks)
    _, want, start = PLAIN.run
    job = replace(PLAIN.job, args=EVERY_STEP, options=dict(callbacks=[SlowDisk(), ChecksBuffers()]))
    train(job, num_ranks, plugin | dict(async_save=True), tmp_path)
    _, got = train(PLAIN.job, 1, {}, resume=str(tmp_path / "checkpoint-2"))
    assert_same_updates(start, got, want, 2e-3 * FP32_SLACK)
