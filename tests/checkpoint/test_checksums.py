"""A file that is not what was saved is named at resume, on every rank, with the way to go on."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM, TrainerCallback

from colo_plugin.checkpoint import checksums
from colo_plugin.checkpoint.files import CheckpointError
from colo_plugin.comm.group import Group
from tests.ranks import RanksFailed, on_connected_ranks, on_ranks
from tests.training import DECODER, Job, train

JOB = Job(config=DECODER | dict(num_hidden_layers=1), args=dict(max_steps=2))
ZERO = dict(zero_stage=1)
UNREAD = {"config.json", "generation_config.json", "training_args.bin"}


@pytest.fixture(scope="module", params=[False, True], ids=["blocking", "async"])
def saved(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    job = replace(JOB, args=dict(max_steps=1, save_strategy="steps", save_steps=1))
    train(job, 2, ZERO | dict(async_save=request.param), root)
    return root / "checkpoint-1"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def test_a_flipped_bit_or_a_lost_file_is_named_on_every_rank(saved, tmp_path):
    names = sorted({path.name for path in saved.iterdir()} - {checksums.NAME, *UNREAD})
    for name in names:
        flip_a_bit(shutil.copytree(saved, tmp_path / f"damaged-{name}") / name)
        (shutil.copytree(saved, tmp_path / f"missing-{name}") / name).unlink()

    def verify_all():
        world = Group.of()
        checksums.verify(saved, world)
        for name in names:
            for harm in ("damaged", "missing"):
                with pytest.raises(CheckpointError, match=rf"/{name} is {harm}.*\nResume from an earlier"):
                    checksums.verify(tmp_path / f"{harm}-{name}", world)

    on_connected_ranks(3, verify_all)


def test_the_advice_lets_a_deliberately_changed_checkpoint_resume(saved, tmp_path):
    edited, slim = (shutil.copytree(saved, tmp_path / name) for name in ("edited", "slim"))
    with (edited / "trainer_state.json").open("a") as file:
        file.write("\n")
    for path in slim.glob("colo_optimizer*"):
        path.unlink()

    def resume(folder):
        try:
            return JOB.make_trainer(tmp_path / "out", 2, ZERO).train(resume_from_checkpoint=str(folder)).global_step
        except CheckpointError as error:
            return str(error)

    for of_edited, of_slim in on_ranks(2, lambda: (resume(edited), resume(slim))):
        assert "trainer_state.json is damaged" in of_edited and "remove its entry" in of_edited
        assert "colo_optimizer.json is missing" in of_slim and "fresh optimizer" in of_slim
    listing = json.loads((edited / checksums.NAME).read_text())
    del listing["files"]["trainer_state.json"]
    (edited / checksums.NAME).write_text(json.dumps(listing))
    for path in [slim / "scheduler.pt", *slim.glob("rng_state*.pth")]:
        path.unlink()
    assert on_ranks(2, lambda: (resume(edited), resume(slim))) == [(2, 2)] * 2


def test_a_file_that_a_resume_does_not_read_is_named_in_a_warning(saved, tmp_path, caplog):
    copy = shutil.copytree(saved, tmp_path / "copy", ignore=shutil.ignore_patterns("training_args.bin"))
    flip_a_bit(copy / "config.json")
    checksums.verify(copy, Group.alone())
    assert "config.json is damaged" in caplog.text and "training_args.bin is missing" in caplog.text


class EditsItsCheckpoint(TrainerCallback):
    """The last rank edits, and the job is then killed in the next step."""

    def __init__(self, is_patient):
        self.supports_async_save = is_patient
        self.has_edited = False

    def on_save(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.has_edited = True
        if args.local_process_index == 1:
            path = min(folder.glob("model*.safetensors"))
            save_file(load_file(path), path.with_name("new"), {"format": "pt", "note": "edited"})
            path.with_name("new").replace(path)
            with (folder / "trainer_state.json").open("a") as file:
                file.write("\n")

    def on_step_begin(self, args, state, control, **_):
        if self.has_edited:
            torch.distributed.barrier()
            os._exit(9)


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
def test_what_on_save_changes_is_no_damage(tmp_path, is_async):
    args = dict(max_steps=4, save_strategy="steps", save_steps=1)
    job = replace(JOB, args=args, options=dict(callbacks=[EditsItsCheckpoint(is_async)]))
    with pytest.raises(RanksFailed, match="exit 9"):
        train(job, 2, ZERO | dict(async_save=is_async), tmp_path)
    folder = tmp_path / "checkpoint-1"
    assert "trainer_state.json" not in checksums.read(folder) and "scheduler.pt" in checksums.read(folder)
    train(JOB, 1, {}, resume=str(folder))


class SavesInItsOwnWay(LlamaForCausalLM):
    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)


def test_a_model_that_saves_itself_over_an_old_checkpoint_is_no_damage(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    job = replace(JOB, edit=lambda model: SavesInItsOwnWay(model.config))
    on_ranks(2, lambda: job.make_trainer(tmp_path / "out", 2, dict(zero_stage=3)).save_model(copy))
    checksums.verify(copy, Group.alone())
    assert not any(name.startswith("model-") or name == "model.safetensors" for name in checksums.read(copy))


@pytest.mark.parametrize(
    ("text", "phrase"), [('{"version": 2}', "Upgrade"), ('{"version": 1', "damaged"), ("[]", "damaged")]
)
def test_a_list_of_checksums_that_cannot_be_read_is_named(tmp_path, text, phrase):
    (tmp_path / checksums.NAME).write_text(text)
    with pytest.raises(CheckpointError, match=f"{checksums.NAME}.*{phrase}"):
        checksums.verify(tmp_path, Group.alone())


def test_the_first_version_of_the_list_is_still_read(tmp_path):
    files = {"empty": {"size": 0, "xxh3_64": "2d06800538d394c2"}}  # XXH3's published value for no bytes
    (tmp_path / checksums.NAME).write_text(json.dumps({"version": 1, "files": files}))
    (tmp_path / "empty").touch()
    checksums.verify(tmp_path, Group.alone())
    (tmp_path / "empty").write_text("x")
    with pytest.raises(CheckpointError, match="has 1 bytes, and was saved with 0"):
        checksums.verify(tmp_path, Group.alone())
