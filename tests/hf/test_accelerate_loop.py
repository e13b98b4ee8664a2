"""Hand-written loops, against the same loop under a stock Accelerator in one process."""

import functools
import tempfile

import datasets
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset

from colo_plugin import ColoPlugin
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, pad, saved_weights, starting_weights, token_rows

JOB = Job(config=DECODER | dict(tie_word_embeddings=True))
NUM_MICROBATCHES = 4  # a step, over all replicas


def make_accelerator(plugin, **options):
    return Accelerator(cpu=True, **options, **({} if plugin is None else {"plugins": [ColoPlugin(**plugin)]}))


def with_accumulate(accelerator, model, loader):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            yield


def with_no_sync(accelerator, model, loader):
    for index, batch in enumerate(loader, 1):
        accelerator.backward(model(**batch).loss * accelerator.num_processes / NUM_MICROBATCHES)
        if index % (NUM_MICROBATCHES // accelerator.num_processes) == 0:
            yield


def with_pipeline_step(accelerator, model, loader):
    """The microbatches are mere indices, so they say nothing about the shapes."""
    batches, size = list(loader), NUM_MICROBATCHES // accelerator.num_processes
    for start in range(0, len(batches), size):
        step = batches[start : start + size]
        loss = accelerator.pipeline_step(lambda index, step=step: model(**step[index]).loss / size, range(size))
        assert 3 < loss < 6
        yield


def run_loop(num_ranks, plugin, backward_passes):
    def run(folder):
        dp = num_ranks // (plugin or {}).get("tp_degree", 1) // (plugin or {}).get("pp_degree", 1)
        steps = NUM_MICROBATCHES // dp if backward_passes is with_accumulate else 1
        accelerator, model = make_accelerator(plugin, gradient_accumulation_steps=steps), JOB.model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2)
        # As in stock accelerate, a schedule advances once for each replica.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (4 * dp))
        loader = DataLoader(JOB.rows, batch_size=2, collate_fn=pad)
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        seen = []
        for _ in backward_passes(accelerator, model, loader):
            if accelerator.sync_gradients:
                seen.append((accelerator.clip_grad_norm_(model.parameters(), 1.0), scheduler.get_last_lr()))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        accelerator.save_model(model, folder)
        accelerator.unwrap_model(model).save_pretrained(
            f"{folder}/pretrained",
            is_main_process=accelerator.is_main_process,
            save_function=accelerator.save,
            state_dict=accelerator.get_state_dict(model),
        )
        return seen

    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(num_ranks, run, folder), saved_weights(folder), saved_weights(f"{folder}/pretrained")


@functools.cache
def stock_loop():
    (seen,), _, weights = run_loop(1, None, with_accumulate)
    return seen, weights, starting_weights(JOB)


@pytest.mark.parametrize(
    ("num_ranks", "plugin", "backward_passes"),
    [
        (4, dict(tp_degree=2, zero_stage=1), with_accumulate),
        (2, dict(zero_stage=3), with_accumulate),
        (1, dict(zero_stage=0, placement="cpu"), with_accumulate),
        (2, dict(zero_stage=0), with_no_sync),
        (2, dict(zero_stage=2), with_no_sync),
        (2, dict(zero_stage=2), with_pipeline_step),
        (4, dict(pp_degree=2), with_pipeline_step),
    ],
)
def test_a_loop_takes_the_same_steps_and_saves_whole_weights(num_ranks, plugin, backward_passes):
    seen, want, start = stock_loop()
    ranks, *saves = run_loop(num_ranks, plugin, backward_passes)
    torch.testing.assert_close(ranks, [seen] * num_ranks, rtol=2e-4, atol=1e-7)
    for got in saves:
        assert_same_updates(start, got, want)


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ({"row": row} for row in range(self.count))


class SizedStream(Stream):
    def __len__(self):
        return self.count


def loaders_of(count):
    table = datasets.Dataset.from_dict({"row": range(count)})
    yield "list", DataLoader(list(Stream(count)), batch_size=2)
    yield "stream", DataLoader(Stream(count), batch_size=2)
    yield "sized stream", DataLoader(SizedStream(count), batch_size=2)
    yield "unequal shards", DataLoader(table.to_iterable_dataset(min(count, 3)), batch_size=2)


def test_gather_for_metrics_gives_each_row_once_in_order():
    def run():
        accelerator, results = make_accelerator(dict(tp_degree=2)), {}
        for count in (1, 6, 8, 9, 11):
            for name, loader in loaders_of(count):
                tensors, objects = results[name, count] = [], []
                for batch in accelerator.prepare(loader):
                    tensors += accelerator.gather_for_metrics(batch)["row"].tolist()
                    objects += accelerator.gather_for_metrics([str(row) for row in batch["row"].tolist()])
        return results

    for results in on_ranks(4, run):
        assert results == {(name, n): (list(range(n)), list(map(str, range(n)))) for name, n in results}


def test_a_replica_acts_as_one_process():
    def run():
        accelerator = make_accelerator(dict(pp_degree=2))
        rank, replica = torch.distributed.get_rank(), accelerator.process_index
        torch.manual_seed(rank)
        noisy = DataLoader(range(8), batch_size=2, shuffle=True, collate_fn=lambda r: torch.tensor(r) + torch.rand(2))
        rows = torch.cat([accelerator.gather(batch) for batch in accelerator.prepare(noisy)])
        with accelerator.split_between_processes(list("abc")) as share:
            pass
        triggers = [accelerator.check_trigger()]
        if rank == 3:
            accelerator.set_trigger()
        triggers += [accelerator.check_trigger(), accelerator.check_trigger()]
        padded = accelerator.pad_across_processes(torch.ones(1 + replica), pad_index=-1)
        total = accelerator.reduce(torch.tensor(1.0 + replica)).item()
        return rows, share, triggers, accelerator.gather(padded).tolist(), total, accelerator.num_processes

    ranks = on_ranks(4, run)
    assert sorted(ranks[0][0].long().tolist()) == list(range(8))
    for rank, (rows, *rest) in enumerate(ranks):
        assert torch.equal(rows, ranks[0][0])
        assert rest == [["c"] if rank % 2 else ["a", "b"], [False, True, False], [1, -1, 1, 1], 3, 2]


def test_a_pipeline_follows_a_change_of_loss_function():
    batch = pad(token_rows(2))

    def run(plugin):
        accelerator = make_accelerator(plugin)
        model = accelerator.prepare(JOB.model())
        losses = [lambda x: model(**x).loss, lambda x: model(**x).loss + model(**x).logits.mean()] * 2
        return [accelerator.pipeline_step(loss_of, [batch]) for loss_of in losses]

    torch.testing.assert_close(on_ranks(2, run, dict(pp_degree=2)), on_ranks(1, run, dict(pp_degree=1)) * 2)


def test_mistakes_in_a_pipelined_loop_are_named_on_every_rank():
    def run():
        accelerator, model = make_accelerator(dict(pp_degree=2)), JOB.model()
        model = accelerator.prepare(model)
        batch = pad(token_rows(2))
        with pytest.raises(ValueError, match="at least one"):
            accelerator.pipeline_step(lambda batch: model(**batch).loss, [])
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            model(input_ids=torch.tensor([[1000]]))
        with pytest.raises(RuntimeError, match="gather_model"):
            model.resize_token_embeddings(100)
        assert accelerator.pipeline_step(lambda batch: model(**batch).loss, [batch]).isfinite()

    on_ranks(2, run)
