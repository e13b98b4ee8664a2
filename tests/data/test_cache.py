"""Tokenized rows are built once, reused, and never stale. All data is model-written."""

import json
import os
import pickle
import signal
import time
from dataclasses import replace

import psutil
import pyarrow as pa
import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer

from colo_plugin.data import DataArguments, DataError, Splits, cache, load_packed, load_supervised, loaders, tokenizing
from colo_plugin.data.report import Report
from tests.ranks import RanksFailed, on_ranks


def write_rows(path, count=40, answer="A"):
    path.write_text("".join(json.dumps({"question": f"Q{n}", "answer": answer * (n > 0)}) + "\n" for n in range(count)))


@pytest.fixture
def args(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    return DataArguments(data=str(tmp_path / "rows.jsonl"), data_cache=str(tmp_path / "cache"))


@pytest.fixture
def num_builds(tmp_path, monkeypatch):
    """Counts in a file, so that forked processes count too."""
    log, build = tmp_path / "builds", loaders._build
    log.touch()

    def logged(*given):
        with log.open("a") as file:
            file.write("x")
        time.sleep(0.1)
        return build(*given)

    monkeypatch.setattr(loaders, "_build", logged)
    return lambda: len(log.read_text())


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_ROWS", 3)
    monkeypatch.setattr(tokenizing, "num_usable_cores", lambda: 3)


def seen(splits):
    return splits.train[:], splits.eval[:], splits.sample_prompts, splits.summary(), splits.preview()


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/*/*/*/train.arrow"))


def test_a_second_run_maps_the_first_ones_rows_and_tells_the_same(args, make_tokenizer, num_builds):
    (first,) = on_ranks(1, lambda: seen(load_supervised(args, make_tokenizer())))
    allocated = pa.total_allocated_bytes()
    second = load_supervised(replace(args, dry_run=True), make_tokenizer())
    assert pa.total_allocated_bytes() <= allocated
    assert seen(second) == first
    assert "dropped, empty 'answer': 1" in second.summary()
    assert num_builds() == 1
    assert pickle.loads(pickle.dumps(second.train))[:] == first[0]


def test_of_a_machines_ranks_one_tokenizes_and_the_others_wait(args, tokenizer, num_builds):
    ranks = on_ranks(4, lambda: seen(load_supervised(args, tokenizer)))
    assert ranks == [ranks[0]] * 4
    assert num_builds() == 1


@pytest.mark.parametrize("most_bytes_to_hash", [0, 1 << 20])
def test_an_edit_that_keeps_a_files_size_and_time_is_seen(args, tokenizer, tmp_path, monkeypatch, most_bytes_to_hash):
    monkeypatch.setattr(cache, "_MOST_BYTES_TO_HASH", most_bytes_to_hash)
    path = tmp_path / "rows.jsonl"
    before = path.stat()
    load_supervised(args, tokenizer)
    write_rows(path, answer="B")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "[[B</s>]]" in load_supervised(args, tokenizer).preview(1)


def test_a_new_file_in_a_folder_is_seen_and_a_cache_in_it_is_not(args, tokenizer, tmp_path):
    (tmp_path / "corpus").mkdir()
    args = replace(args, data=str(tmp_path / "corpus"), data_cache=str(tmp_path / "corpus"), eval_rows=1)
    for number in (1, 2):
        write_rows(tmp_path / "corpus" / f"{number}.jsonl", 11)
        assert len(load_supervised(args, tokenizer).train) == 10 * number - 1


def test_a_changed_tokenizer_or_option_replaces_the_rows(args, make_tokenizer, tmp_path):
    def preview(tokenizer, **flags):
        return on_ranks(1, lambda: load_supervised(replace(args, **flags), tokenizer).preview(1))[0]

    ended = make_tokenizer()
    ended.eos_token = "<end>"
    previews = [
        preview(make_tokenizer()),
        preview(make_tokenizer(start=True)),
        preview(ended),
        preview(make_tokenizer(), max_length=4),
        preview(make_tokenizer(), as_chat=True),
        preview(make_tokenizer(chat_template="{% for m in messages %}>{{ m.content }}{% endfor %}"), as_chat=True),
    ]
    assert len(set(previews)) == len(previews)
    assert len(entries(tmp_path)) == 1


def test_a_tokenizer_that_differs_only_in_its_merges_gets_its_own_rows(args):
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", "10", *ByteLevel.alphabet()])}
    plain, merging = (GPT2Tokenizer(vocab=vocabulary, merges=merges) for merges in ([], [("1", "0")]))
    args = replace(args, eval_data=args.data)
    assert 1 not in load_supervised(args, plain).train[9]["input_ids"]  # "Q10"
    assert 1 in load_supervised(args, merging).train[9]["input_ids"]


def test_rows_that_a_running_job_reads_are_not_deleted(args, tokenizer, tmp_path):
    load_supervised(args, tokenizer)
    (in_use,) = entries(tmp_path)

    def another_job():
        cache._in_use.clear()
        load_supervised(replace(args, max_length=5), tokenizer)

    on_ranks(1, another_job)
    assert in_use in entries(tmp_path)


@pytest.mark.parametrize("name", ["train.arrow", "eval.arrow", "colo_rows.json"])
def test_a_cut_cache_file_is_built_again(args, tokenizer, tmp_path, name):
    (whole,) = on_ranks(1, lambda: seen(load_supervised(args, tokenizer)))
    os.truncate(entries(tmp_path)[0].with_name(name), 20)
    assert seen(load_supervised(args, tokenizer)) == whole


@pytest.mark.parametrize("loader", [load_supervised, load_packed])
def test_workers_give_the_rows_and_counts_of_one_process(args, tokenizer, tmp_path, request, loader):
    args = replace(args, max_length=5)
    alone = seen(loader(args, tokenizer))
    request.getfixturevalue("with_workers")
    assert seen(loader(replace(args, data_cache=str(tmp_path / "other")), tokenizer)) == alone


def test_a_workers_error_keeps_its_line(args, make_tokenizer, with_workers):
    template = "{% for m in messages %}{{ raise_exception('no') if m.content == 'Q30' else m.content }}{% endfor %}"
    with pytest.raises(DataError, match="line 31: the chat template rejects"):
        load_supervised(replace(args, as_chat=True), make_tokenizer(chat_template=template))


def test_a_killed_build_leaves_no_worker_and_no_lock(args, tokenizer, tmp_path, with_workers):
    def killed():
        def die(batch):
            (tmp_path / str(os.getpid())).with_suffix(".pid").touch()
            if os.getppid() == parent:
                os.kill(parent, signal.SIGKILL)
            time.sleep(60)

        parent, encode = os.getpid(), tokenizing._encode
        tokenizing._encode = lambda *given: encode(*given) if os.getpid() == parent else die(given)
        load_supervised(args, tokenizer)

    with pytest.raises(RanksFailed):
        on_ranks(1, killed)
    assert on_ranks(1, lambda: len(load_supervised(args, tokenizer).train), seconds=30) == [36]
    workers = [int(file.stem) for file in tmp_path.glob("*.pid")]
    running = {each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != psutil.STATUS_ZOMBIE}
    assert workers and running.isdisjoint(workers)


def test_a_default_cache_that_cannot_be_written_is_told_and_a_named_one_refused(args, tokenizer, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", args.data)  # a file
    splits = load_supervised(replace(args, data_cache=None), tokenizer)
    assert len(splits.train) == 36
    assert "not cached" in splits.summary()
    with pytest.raises(DataError, match="--data_cache"):
        load_supervised(replace(args, data_cache=args.data), tokenizer)


def test_splits_can_still_be_made_from_tables(tokenizer):
    table = pa.table({"input_ids": [[5, 6, 7]], "labels": [[-100, 6, 7]]})
    splits = Splits(table, table, [], Report(), tokenizer)
    assert splits.summary().startswith("train: 1 rows, 3 tokens, 2 trained, longest 3")
    assert splits.train[0] == {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
