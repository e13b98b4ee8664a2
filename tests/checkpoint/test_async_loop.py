"""`save_state` with async_save, in a hand-written loop."""

import errno
import os
import threading

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from colo_plugin import ColoPlugin
from colo_plugin.checkpoint import background, checksums, writer
from colo_plugin.checkpoint.files import CheckpointError
from colo_plugin.comm.group import Group
from tests.checkpoint.test_loop_state import JOB, NUM_STEPS, loop
from tests.ranks import RanksFailed, on_ranks
from tests.training import assert_same_updates, pad, saved_weights, starting_weights, token_rows

ZERO3 = dict(zero_stage=3, async_save=True)


class Loop:
    """Its writes wait for `gate`."""

    def __init__(self, full_on_rank=None):
        self.accelerator, model = Accelerator(cpu=True, plugins=[ColoPlugin(**ZERO3)]), JOB.model()
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.gate = threading.Event()
        write = writer.write_tensors

        def write_late(*args):
            assert self.gate.wait(20), "the loop did not go on"
            if self.accelerator.local_process_index == full_on_rank:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*args)

        writer.write_tensors = write_late
        self.step()

    def step(self):
        self.accelerator.backward(self.model(**pad(token_rows(2))).loss)
        self.optimizer.step()


@pytest.mark.parametrize("is_automatic", [False, True], ids=["one folder", "automatic names"])
def test_a_loop_resumes_from_a_state_that_was_written_in_the_background(tmp_path, is_automatic):
    def run(plugin, steps):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        loop(plugin, steps, tmp_path, project=project if is_automatic else None)

    on_ranks(1, loop, None, range(NUM_STEPS), tmp_path / "whole")
    on_ranks(2, run, ZERO3, range(2))
    on_ranks(1, run, ZERO3, range(2, NUM_STEPS))
    want = saved_weights(tmp_path / "whole/final")
    assert_same_updates(starting_weights(JOB), saved_weights(tmp_path / "final"), want)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["checkpoint_3"] * is_automatic


def test_exit_waits_and_the_scripts_own_file_stays_even_if_the_world_is_destroyed_first(tmp_path):
    def run():
        job = Loop()
        job.accelerator.save_state(tmp_path / "state")
        assert not (tmp_path / "state").exists()
        job.step()
        (tmp_path / "state").mkdir(exist_ok=True)
        (tmp_path / "state/notes.txt").touch()
        torch.distributed.destroy_process_group()
        job.gate.set()

    on_ranks(2, run)
    assert {"notes.txt", checksums.NAME, "model.safetensors.index.json"} <= set(os.listdir(tmp_path / "state"))
    checksums.verify(tmp_path / "state", Group.alone())


def test_a_failed_write_is_raised_on_every_rank_in_the_next_step_or_else_at_exit(tmp_path, capfd):
    def run():
        job = Loop(full_on_rank=1)
        job.gate.set()
        job.accelerator.save_state(tmp_path / "state")
        background.join()
        with pytest.raises((OSError, RuntimeError), match="No space left"):
            job.step()
        job.accelerator.save_state(tmp_path / "state")

    with pytest.raises(RanksFailed) as failure:
        on_ranks(2, run)
    assert failure.value.errors == {0: "exit 1", 1: "exit 1"}
    assert capfd.readouterr().err.count("No space left") >= 2 and not os.listdir(tmp_path)


def test_a_forked_child_and_a_later_save_pretrained_do_the_checkpoint_no_harm(tmp_path):
    def run():
        job = Loop()
        job.accelerator.save_state(tmp_path / "state")
        if not (child := os.fork()):
            os._exit(background.is_running())
        assert os.waitpid(child, 0)[1] == 0
        job.gate.set()
        job.step()
        job.accelerator.unwrap_model(job.model).save_pretrained(tmp_path / "state")
        job.accelerator.load_state(tmp_path / "state")

    on_ranks(2, run)
    assert [path.name for path in tmp_path.glob("state/model*")] == ["model.safetensors"]


def test_what_the_script_changes_before_its_next_step_or_its_end_is_no_damage(tmp_path):
    def save_and_edit(job, name):
        job.accelerator.save_state(tmp_path / name)
        job.accelerator.wait_for_save()
        job.accelerator.save({"edited": True}, tmp_path / name / "random_states_0.pkl")

    def run():
        job = Loop()
        job.gate.set()
        save_and_edit(job, "stepped")
        job.step()
        checksums.verify(tmp_path / "stepped", Group.alone())
        save_and_edit(job, "refused")
        with pytest.raises(CheckpointError, match="is damaged"):
            job.accelerator.load_state(tmp_path / "refused")
        save_and_edit(job, "moved")
        (tmp_path / "moved").rename(tmp_path / "elsewhere")
        save_and_edit(job, "last")

    on_ranks(1, run)
    checksums.verify(tmp_path / "last", Group.alone())
    assert "random_states_0.pkl" in checksums.read(tmp_path / "refused")


def test_a_hooks_weights_do_not_hide_the_snapshots_and_inference_mode_spoils_no_buffer(tmp_path):
    def run():
        job = Loop()
        job.gate.set()
        with torch.inference_mode():
            job.accelerator.save_state(tmp_path / "first")
        job.accelerator.register_save_state_pre_hook(lambda models, _, folder: models[0].save_pretrained(folder))
        job.accelerator.save_state(tmp_path / "state")

    on_ranks(2, run)
    assert sorted(path.name for path in tmp_path.glob("state/model*")) == [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
    ]
