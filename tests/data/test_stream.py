"""A streamed corpus: who reads what, and where a resumed run goes on. All data is model-written."""

import json
import os
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
from accelerate import Accelerator
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import Trainer

from colo_plugin import ColoPlugin
from colo_plugin.data import Collator, DataArguments, DataError, load_packed, load_supervised
from colo_plugin.data.shares import epoch_shares
from colo_plugin.hf.planning import _sample_rows
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, Job, assert_same_updates, starting_weights, train

NUM_HELD = 3


def write_corpus(folder, counts):
    folder.mkdir()
    numbers = iter(range(sum(counts)))
    for index, count in enumerate(counts):
        (folder / f"{index:02}.txt").write_text("".join(f"d{number:04}.\n" for number in islice(numbers, count)))
    return DataArguments(data=str(folder), streaming=True, max_length=10, eval_rows=NUM_HELD)


def text_of(tokenizer, rows):
    return "".join(tokenizer.decode(row["input_ids"]) for row in rows)


def documents_of(tokenizer, rows):
    return [int(number) for number in re.findall(r"d(\d{4})\.", text_of(tokenizer, rows))]


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_disjoint_whole_and_even(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 5, 1000, 1001, 3000]) for _ in range(draw.randint(0, 20))] + [2000]
    num_readers = draw.choice([1, 2, 3, 8])
    shares = epoch_shares(sizes, seed, num_readers)
    taken = [[(p.shard, n) for p in share for n in range(sizes[p.shard]) if p.holds(n)] for share in shares]
    assert sorted(each for own in taken for each in own) == [
        (s, n) for s, size in enumerate(sizes) for n in range(size)
    ]
    assert list(map(len, taken)) == pytest.approx([sum(sizes) / num_readers] * num_readers, rel=0.06)
    assert all(sum(piece.high - piece.low < 1 for piece in share) <= 2 for share in shares)


def test_with_about_equal_files_no_two_readers_open_the_same():
    sizes = [random.Random(index).randint(995, 1005) for index in range(2048)]
    shares = epoch_shares(sizes, 0, 256)
    assert sum(map(len, shares)) < 1.1 * len(sizes)
    assert sum(map(len, epoch_shares([1000] * 2048, 0, 1024))) == 2048


@pytest.mark.parametrize(("counts", "num_workers"), [([2, 30, 9], 0), ([41], 2), ([1] * 41, 2)])
def test_an_epoch_has_each_document_that_is_not_held_out_once(tmp_path, tokenizer, counts, num_workers):
    splits = load_packed(replace(write_corpus(tmp_path / "corpus", counts), max_length=7), tokenizer)
    rows = list(DataLoader(splits.train, None, num_workers=num_workers))
    assert sorted(documents_of(tokenizer, rows)) == list(range(NUM_HELD, 41))
    assert documents_of(tokenizer, splits.eval) == list(range(NUM_HELD))
    assert "[[d00" in splits.preview(1)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_stream_of_one_file_has_the_rows_of_the_cache(tmp_path, tokenizer, isolate):
    args = write_corpus(tmp_path / "corpus", [25])
    (tmp_path / "held.txt").write_text("abc")
    args = replace(args, eval_data=str(tmp_path / "held.txt"), isolate_documents=isolate)
    streamed, cached = load_packed(args, tokenizer), load_packed(replace(args, streaming=False), tokenizer)
    assert list(streamed.train) == list(cached.train)
    assert list(streamed.eval) == list(cached.eval)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_data_set_is_streamed_by_its_shards(tmp_path, tokenizer, monkeypatch, is_saved):
    rows = Dataset.from_dict({"text": [f"d{number:04}." for number in range(40)]})
    rows.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, split, streaming: streaming and rows.to_iterable_dataset(4))
    args = DataArguments(data=str(tmp_path / "saved") if is_saved else "some/name", streaming=True, max_length=7)
    splits = load_packed(args, tokenizer)
    assert f"{40 if is_saved else 4} shards" in splits.summary()
    streamed = DataLoader(splits.train, None, num_workers=2)
    assert sorted(documents_of(tokenizer, [*streamed, *splits.eval])) == list(range(40))


@pytest.mark.parametrize("seed", range(12))
def test_other_readers_go_on_with_each_token_that_is_left(tmp_path, tokenizer, seed):
    draw = random.Random(seed)
    args = write_corpus(tmp_path / "corpus", [draw.randint(20, 90) for _ in range(draw.randint(2, 5))])
    stream = load_packed(args, tokenizer).train
    tokens, saved = Counter(), None
    for is_last in (False, False, True):
        readers = stream.colo_readers(draw.randint(1, 3), saved)
        cursors = [readers.start(reader) for reader in range(readers.num_readers)]
        for reader, start in enumerate(cursors):
            for row, cursor in islice(readers.rows(reader, start), None if is_last else 2):
                if cursor.epoch == 1:
                    break
                tokens.update(row["input_ids"])
                cursors[reader] = cursor
        saved = json.loads(json.dumps(readers.state(cursors)))
    whole = Counter(token for row in stream for token in row["input_ids"])
    for counts in (tokens, whole):
        del counts[tokenizer.eos_token_id]  # a last row of one token is left out
    assert tokens == whole


def test_dropped_rows_are_counted_aloud_and_bad_flags_refused(tmp_path, tokenizer, caplog):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": "ab" * (number % 2)}) + "\n" for number in range(30)))
    args = DataArguments(data=str(path), streaming=True)
    stream = load_packed(args, tokenizer).train
    list(stream)
    assert "dropped, empty 'text': 10 so far" in caplog.text
    with pytest.raises(DataError, match="too few usable documents for 500 readers"):
        [next(readers.rows(n, readers.start(n))) for readers in [stream.colo_readers(500)] for n in range(500)]
    with pytest.raises(DataError, match="--streaming is for packed rows"):
        load_supervised(args, tokenizer)


def test_a_worker_does_not_wait_for_the_tokenizers_threads(tmp_path, tokenizer):
    args = write_corpus(tmp_path / "corpus", [20])

    def first_row():
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        return next(iter(DataLoader(load_packed(args, tokenizer).train, None, num_workers=1, timeout=30)))

    assert documents_of(tokenizer, on_ranks(1, first_row)) == [NUM_HELD]


def test_a_held_out_folder_inside_the_corpus_is_not_trained(tmp_path, tokenizer):
    args = write_corpus(tmp_path / "corpus", [4])
    (tmp_path / "corpus/held").mkdir()
    (tmp_path / "corpus/held/a.txt").write_text("d0009.")
    splits = load_packed(replace(args, eval_data=str(tmp_path / "corpus/held"), max_length=7), tokenizer)
    assert documents_of(tokenizer, splits.train) == [0, 1, 2, 3]
    assert documents_of(tokenizer, splits.eval) == [9]
    assert _sample_rows(splits.train, None) == (7, 1.0)


class Recording(Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        vars(self).setdefault("seen", []).append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *args, **kwargs)


class OwnLoader(Recording):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, 4, collate_fn=self.data_collator))


def streaming_job(args, tokenizer, **training):
    return Job(
        config=DECODER | dict(vocab_size=len(tokenizer), num_hidden_layers=2),
        rows=load_packed(args, tokenizer).train,
        args=dict(max_steps=5) | training,
        trainer=Recording,
        options=dict(data_collator=Collator(tokenizer)),
        after=lambda trainer: trainer.seen,
    )


def rows_seen(ranks):
    """In the order of the steps."""
    return [
        row for batches in zip(*(rank["after"] for rank in ranks), strict=True) for batch in batches for row in batch
    ]


@pytest.mark.parametrize(
    ("num_ranks", "plugin", "num_workers", "trainer"),
    [(1, {}, 0, Recording), (2, dict(zero_stage=3), 2, Recording), (4, dict(pp_degree=2), 0, OwnLoader)],
)
def test_a_resumed_stream_goes_on_at_the_same_row(tmp_path, tokenizer, num_ranks, plugin, num_workers, trainer):
    args = write_corpus(tmp_path / "corpus", [20, 7, 14])  # the last steps are in the second epoch
    saving = dict(save_strategy="steps", save_steps=3, gradient_accumulation_steps=1, per_device_train_batch_size=4)
    job = replace(streaming_job(args, tokenizer, dataloader_num_workers=num_workers, **saving), trainer=trainer)
    whole, want = train(job, num_ranks, plugin, tmp_path / "run")
    resumed, got = train(job, num_ranks, plugin, resume=str(tmp_path / "run/checkpoint-3"))
    assert [rank["after"] for rank in resumed] == [rank["after"][3:] for rank in whole]
    assert_same_updates(starting_weights(job), got, want)


def test_replicas_read_their_own_files_and_train_as_stock_does_on_those_rows(tmp_path, tokenizer):
    job = streaming_job(replace(write_corpus(tmp_path / "corpus", [30] * 4), max_length=7), tokenizer)
    job.rows.source.shards[:] = [
        replace(shard, read=lambda report, shard=shard: (opened.append(shard.name), shard.read(report))[1])
        for shard in job.rows.source.shards
    ]
    opened = []
    job.after = lambda trainer: (trainer.seen, opened)
    ranks, got = train(job, 2, dict(zero_stage=2))
    first, second = (set(rank["after"][1]) for rank in ranks)
    assert first and second and first.isdisjoint(second)
    rows = [{"input_ids": ids, "labels": ids} for ids in rows_seen([{"after": rank["after"][0]} for rank in ranks])]
    assert len(set(documents_of(tokenizer, rows))) == len(rows) == 40
    _, want = train(replace(job, rows=rows, args=job.args | dict(train_sampling_strategy="sequential")))
    assert_same_updates(starting_weights(job), got, want)


def test_a_resume_on_other_replicas_repeats_no_document_and_refuses_another_corpus(tmp_path, tokenizer):
    args = replace(write_corpus(tmp_path / "corpus", [60, 33]), max_length=7)
    job = streaming_job(args, tokenizer, save_strategy="steps", save_steps=2)
    checkpoint = str(tmp_path / "run/checkpoint-2")
    before = rows_seen(train(job, 2, dict(zero_stage=1), tmp_path / "run")[0])[:16]
    after = rows_seen(train(job, 1, {}, resume=checkpoint)[0])
    assert len(set(map(tuple, before + after))) == 40
    (tmp_path / "corpus/2.txt").write_text("More.")
    with pytest.raises(RanksFailed, match=r"has other files.*ignore_data_skip") as failure:
        train(streaming_job(args, tokenizer), 2, dict(zero_stage=1), resume=checkpoint)
    assert len(failure.value.errors) == 2


def test_a_loops_pass_ends_together_and_covers_the_corpus(tmp_path, tokenizer):
    stream = load_packed(replace(write_corpus(tmp_path / "corpus", [31, 10]), max_length=7), tokenizer).train

    def loop():
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=1)])
        loader = accelerator.prepare(DataLoader(stream, 2, collate_fn=Collator(tokenizer)))
        return [[{"input_ids": ids} for batch in loader for ids in batch["input_ids"].tolist()] for _ in range(2)]

    for first, second in zip(*on_ranks(2, loop), strict=True):
        assert len(first) == len(second) <= 24
        assert set(documents_of(tokenizer, first + second)) == set(range(NUM_HELD, 41))
