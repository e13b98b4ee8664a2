"""A checkpoint that cannot be resumed exactly is refused on every rank, with the file and the cause."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.ranks import on_ranks
from tests.training import DECODER, Job, train

SMALL = DECODER | dict(num_hidden_layers=2)
JOB = Job(config=SMALL, args=dict(max_steps=2))
INDEX, SHARD = "colo_optimizer.json", "colo_optimizer-00001.safetensors"
CHECKSUMS = "colo_checksums.json"
ZERO = dict(zero_stage=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    job = replace(JOB, args=dict(max_steps=1, save_strategy="steps", save_steps=1))
    train(job, 2, ZERO, root / "plugin")
    train(job, 1, None, root / "stock")
    return {kind: root / kind / "checkpoint-1" for kind in ("plugin", "stock")}


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def remove(path):
    path.unlink()


def editing(change):
    def edit(path):
        change(index := json.loads(path.read_text()))
        path.write_text(json.dumps(index))

    return edit


def swap_shards(path):
    shutil.copyfile(path.with_name("colo_optimizer-00000.safetensors"), path)


def drop_a_piece(index):
    next(entry["pieces"] for entry in index["parameters"].values() if len(entry["pieces"]) > 1).pop()


def freeze_the_head(model):
    model.lm_head.requires_grad_(False)
    return model


def keep(path):
    pass


FILES = ["model.safetensors", "scheduler.pt", "trainer_state.json"]
CASES = [
    *[("plugin", name, harm, JOB, "missing") for name in (*FILES, INDEX, SHARD) for harm in (truncate, remove)],
    *[("stock", "optimizer.pt", harm, JOB, "missing") for harm in (truncate, remove)],
    *[("plugin", "rng_state_1.pth", harm, JOB, "missing") for harm in (truncate, remove)],
    ("plugin", INDEX, editing(lambda index: index.update(version=3)), JOB, "Upgrade colo_plugin"),
    ("plugin", INDEX, editing(lambda index: index.pop("parameters")), JOB, "damaged"),
    ("plugin", INDEX, editing(lambda index: index["param_groups"][0].update(lr=None)), JOB, "lr is None"),
    ("plugin", INDEX, editing(drop_a_piece), JOB, "do not cover"),
    ("plugin", SHARD, swap_shards, JOB, "does not hold"),
    ("plugin", "model.safetensors", keep, replace(JOB, config=SMALL | dict(hidden_size=32)), "another model"),
    ("plugin", "model.safetensors", keep, replace(JOB, config=SMALL | dict(num_hidden_layers=1)), "another model"),
    ("plugin", INDEX, keep, replace(JOB, edit=freeze_the_head), "other trainable parameters"),
    ("stock", "optimizer.pt", keep, replace(JOB, edit=freeze_the_head), "other trainable parameters"),
    ("plugin", INDEX, keep, replace(JOB, args=dict(optim="sgd")), "another optimizer"),
    ("stock", "optimizer.pt", keep, replace(JOB, args=dict(optim="sgd")), "another optimizer"),
]


def test_damaged_or_foreign_checkpoint_is_refused_by_name(saved, tmp_path):
    for number, (kind, name, harm, *_) in enumerate(CASES):
        # Without checksums, as earlier releases saved, the readers themselves must notice.
        harm(shutil.copytree(saved[kind], tmp_path / str(number), ignore=shutil.ignore_patterns(CHECKSUMS)) / name)

    def refusal(number, job):
        try:
            job.make_trainer(tmp_path / "out", 2, ZERO).train(resume_from_checkpoint=str(tmp_path / str(number)))
        except (ValueError, RuntimeError) as error:
            return str(error)
        return "It resumed."

    for messages in on_ranks(2, lambda: [refusal(number, case[3]) for number, case in enumerate(CASES)]):
        for message, (_, name, _, _, cause) in zip(messages, CASES, strict=True):
            assert name in message and cause in message, (name, cause, message)
