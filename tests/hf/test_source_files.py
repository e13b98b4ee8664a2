"""The weights that were loaded are the ones that train, whatever happens to their file meanwhile."""

import gc
import os
import shutil
import subprocess
import threading

import pytest
import torch

from colo_plugin.config import Refusal
from colo_plugin.tensor import source_file
from tests.hf.test_loading import Pretrained, load
from tests.ranks import on_ranks
from tests.training import DECODER, Job

JOB = Job("mixtral", DECODER | dict(num_local_experts=2, num_hidden_layers=1))
NAME = "model.safetensors"


def replace(path, other):
    os.replace(shutil.copyfile(other, path.with_name("new")), path)


KEEP_THE_BYTES = [replace, lambda path, _: path.unlink(), lambda path, _: path.chmod(0o600)]
WRITE_IN_PLACE = [
    lambda path, other: shutil.copyfile(other, path),
    lambda path, other: subprocess.run(["cp", other, path], check=True),
    lambda path, _: os.truncate(path, 100),
    lambda path, other: (shutil.copyfile(other, path), replace(path, other)),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def save():
        model = JOB.model().bfloat16()
        model.save_pretrained(root / "old")
        model.load_state_dict({key: value + (value.dim() > 1) for key, value in model.state_dict().items()})
        model.save_pretrained(root / "new")

    root = tmp_path_factory.mktemp("models")
    on_ranks(1, save)
    return root / "old", root / "new"


def shard_after(change, models, folder, dtype=torch.float32):
    """Asserts that the sharded weights are the old file's."""
    old, new = models
    model = load(shutil.copytree(old, folder), True, dtype)
    model.lm_head.weight.sum()  # one weight is read before the change
    change(folder / NAME, new / NAME)
    trainer = Job(edit=lambda _: model).make_trainer(folder / "out", 1, {})
    got = trainer.accelerator.get_state_dict(model)
    torch.testing.assert_close(got, load(old, False, dtype).state_dict(), rtol=0, atol=0)


def test_loaded_weights_outlast_any_change_of_their_file(models, tmp_path):
    with (models[0] / NAME).open("rb") as file:
        if not source_file._take_lease(file):
            pytest.skip("this file system grants no leases")

    def job():
        for number, change in enumerate(KEEP_THE_BYTES + WRITE_IN_PLACE):
            shard_after(change, models, tmp_path / str(number), (torch.float32, torch.bfloat16)[number % 2])

    on_ranks(1, job)


def test_without_a_lease_a_write_in_place_is_refused_by_name(models, tmp_path, monkeypatch):
    def job():
        for number, change in enumerate(KEEP_THE_BYTES):
            shard_after(change, models, tmp_path / f"kept-{number}")
        for number, change in enumerate(WRITE_IN_PLACE):
            with pytest.raises(Refusal, match=f"{number}/{NAME} was overwritten after from_pretrained"):
                shard_after(change, models, tmp_path / str(number))

    monkeypatch.setattr(source_file, "_take_lease", lambda file: False)
    on_ranks(1, job)


def test_sharding_lets_go_of_the_file_and_its_thread(models, tmp_path):
    def job():
        trainer = Pretrained(folder=models[0], is_lazy=True).make_trainer(tmp_path, 1, {})
        assert len(source_file._files) == 1
        trainer.accelerator.prepare_model(trainer.model)
        gc.collect()
        assert not source_file._files
        for thread in threading.enumerate():
            if thread.name == "colo-source-files":
                thread.join()

    on_ranks(1, job)


def test_ranks_that_loaded_different_versions_start_from_the_first_ranks(models, tmp_path):
    def job():
        pretrained = Pretrained(folder=models[int(os.environ["RANK"])], is_lazy=True)
        trainer = pretrained.make_trainer(tmp_path, 2, dict(zero_stage=3))
        return trainer.accelerator.get_state_dict(trainer.model), load(models[0], False).state_dict()

    torch.testing.assert_close(*on_ranks(2, job)[0], rtol=0, atol=0)
