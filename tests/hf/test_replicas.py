"""To a script a replica is one process, and data that would lose rows is refused."""

import copy
import logging
import pickle
import random
from dataclasses import replace

import datasets
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import Trainer, TrainingArguments

from colo_plugin import ColoPlugin
from colo_plugin.comm.dims import ParallelDims
from colo_plugin.config import ENVIRONMENT_VARIABLE, Refusal
from colo_plugin.hf.accelerator.data_check import Facts, problems_of
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.training import DECODER, Job, pad, token_rows, train

JOB = Job(config=DECODER | dict(num_hidden_layers=2), args=dict(max_steps=2))
TP = dict(tp_degree=2)


def counts(args):
    return args.world_size, args.process_index


def test_arguments_count_replicas_and_still_save_on_one_rank(tmp_path, monkeypatch):
    def run():
        trainer = JOB.make_trainer(tmp_path, 4, TP)
        args, rank = trainer.args, dist.get_rank()
        args.log_on_each_node = False
        assert counts(args) == (2, rank // 2)
        assert args.should_save == args.should_log == trainer.is_world_process_zero() == (rank == 0)
        assert trainer.get_total_train_batch_size(args) == 8
        assert type(args) is TrainingArguments
        assert b"colo_plugin" not in pickle.dumps(args)
        assert counts(copy.copy(args)) == (4, rank)

        alone = Trainer(JOB.model(), args, plugins=[ColoPlugin(tp_degree=4)])
        assert (counts(args), counts(trainer.args)) == ((1, 0), (2, rank // 2))
        with alone.args.main_process_first():
            assert (tmp_path / "first").exists() == (rank > 0)
            (tmp_path / "first").touch()
        stock = Trainer(JOB.model(), args)
        assert (counts(stock.args), counts(alone.args)) == ((4, rank), (1, 0))
        args.max_steps = 7
        assert trainer.args.max_steps == 7

        monkeypatch.setenv(ENVIRONMENT_VARIABLE, '{"pp_degree": 2}')
        assert counts(TrainingArguments(tmp_path, use_cpu=True)) == (2, rank % 2)

    on_ranks(4, run)


class ByRank(IterableDataset):
    def __iter__(self):
        return iter(JOB.rows[dist.get_rank() :: 2])


class EveryOther:
    def __len__(self):
        return len(JOB.rows) // 2

    def __iter__(self):
        return iter(range(dist.get_rank(), len(JOB.rows), 2))


def loaders_that_drop_rows():
    rows, rank = JOB.rows, dist.get_rank()
    table = datasets.Dataset.from_list(rows)
    yield "sampler takes", DataLoader(rows, 2, sampler=DistributedSampler(rows), collate_fn=pad)
    yield "sampler takes", DataLoader(rows, 2, sampler=EveryOther(), collate_fn=pad)
    yield "2 shards for 1", DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 0), collate_fn=pad)
    yield "number of rows", DataLoader(rows[rank:], 2, collate_fn=pad)
    yield "their rows", DataLoader(split_dataset_by_node(table, rank, 2), 2, collate_fn=pad)
    yield "shard of the", DataLoader(split_dataset_by_node(table.to_iterable_dataset(2), rank, 2), 2, collate_fn=pad)
    yield "rows of their stream", DataLoader(ByRank(), 2, collate_fn=pad)


class Noisy:
    """Draws from a generator of its own, and from the script's."""

    def __init__(self):
        self.generator = random.Random(dist.get_rank())

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.generator.random() + random.random()


def test_rows_that_would_be_dropped_and_schedules_that_differ_are_refused(tmp_path):
    def run():
        trainer = JOB.make_trainer(tmp_path, 2, TP)
        for cause, loader in loaders_that_drop_rows():
            trainer.get_train_dataloader = lambda loader=loader: loader
            with pytest.raises(Refusal, match=f"{cause}.*replica"):
                trainer.train()
        del trainer.get_train_dataloader
        trainer.args.learning_rate *= 1 + dist.get_rank()
        with pytest.raises(Refusal, match=r"differ in learning_rate \(0.01 and 0.02\)"):
            trainer.train()
        assert trainer.state.global_step == 0

        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**TP)])
        for cause, loader in loaders_that_drop_rows():
            with pytest.raises(Refusal, match=f"{cause}.*replica"):
                next(iter(accelerator.prepare(loader)))
        torch.manual_seed(dist.get_rank())
        noise = torch.cat(list(accelerator.prepare(DataLoader(Noisy(), 2, shuffle=True))))
        return noise, torch.rand(3)

    torch.testing.assert_close(*on_ranks(2, run))


def test_replicas_may_hold_different_rows_unless_accelerate_shares_them_out():
    ranks = [Facts({"their rows": bytes([rank // 8])}, {"steps": 5}, False, 128) for rank in range(1024)]
    dims = ParallelDims(dp_shard=128, tp=8)
    assert problems_of(ranks, dims) == []
    (problem,) = problems_of([replace(rank, is_shared_out=True) for rank in ranks], dims)
    assert "Ranks 0 and 8 differ in their rows. A prepared loader" in problem


class Contrastive(Trainer):
    def compute_loss(self, model, inputs, **options):
        mine = model(**inputs).loss
        if not dist.is_initialized():
            return mine * mine.detach()
        everyone, total = [torch.empty(()) for _ in range(dist.get_world_size())], mine.detach().clone()
        dist.all_gather(everyone, mine.detach())
        dist.all_reduce(total)
        dist.broadcast(everyone[0], 0)
        return mine * (total + sum(everyone)) / (2 * len(everyone))

    def train(self, **options):
        self.warnings = []
        logging.getLogger("colo_plugin").addFilter(lambda record: self.warnings.append(record.getMessage()))
        return super().train(**options)


def check_one_warning(trainer):
    if dist.is_initialized():
        everyone = [None, None]
        dist.all_gather_object(everyone, [text for text in trainer.warnings if "collective" in text])
        (warning,) = everyone[0] + everyone[1]
        assert "accelerator.gather" in warning


CONTRASTIVE = Oracle(replace(JOB, trainer=Contrastive, after=check_one_warning))


@pytest.mark.parametrize("axis", ["tp_degree", "pp_degree"])
def test_world_wide_collective_in_a_loss_gets_one_warning_and_counts_each_rank(axis):
    CONTRASTIVE.check(2, **{axis: 2})


class Rows(IterableDataset):
    """Each worker takes its own share. It notes which ranks read it."""

    def __init__(self, rows, folder):
        self.rows = rows
        self.folder = folder

    def __iter__(self):
        (self.folder / f"read-by-{dist.get_rank() if dist.is_initialized() else 0}").touch()
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


def test_one_replica_reads_a_stream_with_all_workers_and_a_short_last_batch_keeps_its_weight(tmp_path):
    def after(trainer):
        trainer.args.dataloader_num_workers = 0
        return [trainer.evaluate(Rows(token_rows(count, seed=1), tmp_path))["eval_loss"] for count in (5, 7)]

    job = replace(JOB, rows=Rows(JOB.rows, tmp_path), args=JOB.args | dict(dataloader_num_workers=2), after=after)
    oracle = Oracle(job)
    oracle.check(2, zero_stage=1)
    oracle.check(1, zero_stage=0)
    assert [path.name for path in tmp_path.iterdir()] == ["read-by-0"]


class TakesLists(Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs(pad(inputs))


def test_batches_may_be_lists_and_the_memory_report_may_be_unwritable(tmp_path):
    (tmp_path / "colo_memory.json").mkdir()
    job = replace(JOB, trainer=TakesLists, options=dict(data_collator=list))
    (want,), _ = train(job)
    for rank in train(job, 2, TP, tmp_path)[0]:
        torch.testing.assert_close(rank, want, rtol=2e-4, atol=2e-5)


def test_sampling_in_groups_is_refused_on_a_split_model(tmp_path):
    def run():
        args = TrainingArguments(tmp_path, use_cpu=True)
        args.num_generations = 2  # as in GRPOConfig and RLOOConfig
        Trainer(JOB.model(), args, plugins=[ColoPlugin(zero_stage=3)])
        with pytest.raises(Refusal, match=r"GRPO and RLOO.*Use zero_stage"):
            Trainer(JOB.model(), args, plugins=[ColoPlugin(**TP)])

    on_ranks(2, run)
