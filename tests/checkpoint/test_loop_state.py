"""`save_state` and `load_state` in a hand-written loop."""

import errno

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from colo_plugin import ColoPlugin
from colo_plugin.checkpoint import writer
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, Job, assert_same_updates, pad, saved_weights, starting_weights, token_rows

JOB = Job(config=DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True))
NUM_STEPS = 4
TP, ZERO3 = (2, dict(tp_degree=2)), (2, dict(zero_stage=3))


def linear_decay(optimizer, horizon):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / horizon)


def loop(plugin, steps, folder, make_scheduler=linear_decay, project=None):
    """Every replica takes the same batch, so each layout takes the same steps."""
    plugins = {"plugins": [ColoPlugin(**plugin)]} if plugin else {}
    accelerator, model = Accelerator(cpu=True, project_config=project, **plugins), JOB.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2)
    scheduler = make_scheduler(optimizer, NUM_STEPS * accelerator.num_processes)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    state = None if project else folder / "state"
    if steps.start:
        accelerator.load_state(state)
    for step in steps:
        accelerator.backward(model(**pad(token_rows(2, step))).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accelerator.save_state(state)
    model.save_pretrained(folder / "final")


@pytest.mark.parametrize("make_scheduler", [linear_decay, torch.optim.lr_scheduler.CosineAnnealingLR])
def test_loop_resumes_from_stock_and_across_layouts_at_the_same_learning_rate(tmp_path, make_scheduler):
    on_ranks(1, loop, None, range(NUM_STEPS), tmp_path / "whole", make_scheduler)
    on_ranks(1, loop, None, range(1), tmp_path, make_scheduler)
    (tmp_path / "state/notes.txt").write_text("the user's own")
    on_ranks(2, loop, ZERO3[1], range(1, 2), tmp_path, make_scheduler)
    on_ranks(2, loop, TP[1], range(2, NUM_STEPS), tmp_path, make_scheduler)
    assert_same_updates(
        starting_weights(JOB), saved_weights(tmp_path / "final"), saved_weights(tmp_path / "whole/final")
    )
    assert (tmp_path / "state/notes.txt").exists() and not (tmp_path / "state/optimizer.bin").exists()


@pytest.mark.parametrize("is_automatic", [False, True], ids=["one folder", "automatic names"])
def test_failed_save_leaves_the_last_state_in_place(tmp_path, is_automatic):
    def run(steps, is_full=False):
        def full_disk(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if is_full:
            writer.write_tensors = full_disk
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        loop(TP[1], steps, tmp_path, project=project if is_automatic else None)

    on_ranks(1, loop, None, range(NUM_STEPS), tmp_path / "whole")
    on_ranks(2, run, range(2))
    with pytest.raises(RanksFailed, match="No space left"):
        on_ranks(2, run, range(2, 3), is_full=True)
    on_ranks(2, run, range(2, NUM_STEPS))
    assert_same_updates(
        starting_weights(JOB), saved_weights(tmp_path / "final"), saved_weights(tmp_path / "whole/final")
    )
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["checkpoint_3"] * is_automatic
