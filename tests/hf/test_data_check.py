"""Checking and sharing a script's data neither changes it nor stops a sound job."""

import itertools
import logging
import random
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import datasets
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from colo_plugin import ColoPlugin
from colo_plugin.config import Refusal
from colo_plugin.hf.accelerator.peeking import stored_row, throwaway_copy
from tests.ranks import on_ranks
from tests.training import DECODER, Job

ROWS = list(range(40))


class Unreadable:
    num_reads = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        Unreadable.num_reads += 1


class Endless:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return itertools.cycle(self.indices)


class Views(IterableDataset):
    def __init__(self):
        self.generator = random.Random(dist.get_rank())
        self.num_passes = 0

    def __iter__(self):
        self.num_passes += 1
        buffer = torch.full((1000,), self.generator.random())
        return iter([{"x": buffer[:4], "nested": SimpleNamespace(x=buffer[4:8])}] * 2)


def test_stored_rows_are_read_without_the_scripts_code():
    table = datasets.Dataset.from_dict({"x": ROWS}).select([5, 3]).with_transform(lambda _: {"x": ["own"]})
    assert stored_row(Subset(ConcatDataset([ROWS, table]), [0, 41]), 1) == [{"x": 3}]
    assert table[0] == {"x": "own"}
    with open(__file__) as file, pytest.raises(TypeError, match="share a resource"):
        throwaway_copy(SimpleNamespace(file=file), {})


def test_sound_loaders_are_left_alone_and_views_travel_without_their_buffer(tmp_path):
    def run():
        for plugin in (dict(zero_stage=1), dict(tp_degree=2)):
            accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)])
            rank = dist.get_rank()
            accelerator.prepare(DataLoader(Subset(Unreadable(), range(4)), 2))
            assert Unreadable.num_reads == 0
            torch.manual_seed(rank)
            for sampler in (
                SubsetRandomSampler(ROWS[:24]),
                WeightedRandomSampler([1.0] * 40, 16, generator=torch.Generator().manual_seed(rank)),
                Endless(ROWS[rank:] + ROWS[:rank]),
            ):
                assert len(next(iter(accelerator.prepare(DataLoader(ROWS, 4, sampler=sampler))))) == 4
            for sampler in (SubsetRandomSampler(ROWS[rank::2]), Endless(ROWS[rank::2])):
                with pytest.raises(Refusal, match="sampler takes"):
                    accelerator.prepare(DataLoader(ROWS, 4, sampler=sampler))
            batch, *_ = accelerator.prepare(DataLoader(stream := Views(), 1, collate_fn=lambda rows: rows[0]))
            assert stream.num_passes <= 1
            if rank:
                assert batch["x"].untyped_storage().nbytes() == batch["nested"].x.untyped_storage().nbytes() == 16

        job = Job(config=DECODER | dict(num_hidden_layers=1), args=dict(max_steps=1))
        trainer, own = job.make_trainer(tmp_path, 2, dict(zero_stage=1)), job.rows[rank : rank + 4]
        with pytest.raises(Refusal, match="their rows"):
            trainer.evaluate(own)
        trainer.train()
        logging.getLogger("colo_plugin").addHandler(log := BufferingHandler(100))
        trainer.evaluate(own)
        return sum("their rows" in record.getMessage() for record in log.buffer)

    assert on_ranks(2, run) == [1, 0]
