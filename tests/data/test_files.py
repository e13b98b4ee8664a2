"""Files as people save them give the rows of a clean one, or a message with the line. All data is model-written."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import datasets
import pyarrow as pa
import pytest

from colo_plugin.data import DataArguments, DataError, load_supervised

ROWS = [{"question": "Café, or tea?", "answer": "Tea"}, {"question": "Price?", "answer": "1.50"}]
SHOWN = ["Café, or tea?\n[[Tea</s>]]", "Price?\n[[1.50</s>]]"]
CSV = 'question,answer\n"Café, or tea?",Tea\nPrice?,1.50\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def arrow(new_writer):
    table, sink = pa.Table.from_pylist(ROWS), pa.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue().to_pybytes()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


SAVED = {
    "clean.csv": CSV,
    "capitals.CSV": CSV.replace("question,answer", " Question , ANSWER "),
    "semicolons.csv": "sep=;\nquestion;answer\nCafé, or tea?;Tea\nPrice?;1.50",
    "title.csv": "Answer\nExported, today\n\n" + CSV,
    "blanks.csv": CSV.replace("\n", ",\r\n,,\r\n  \r\n"),
    "index.csv": ',answer,question\n0,Tea,"Café, or tea?"\n1,1.50,Price?\n',
    "joined.csv": CSV.replace("Price", "\ufeffquestion,answer\nPrice"),
    "tabs.tsv": "question\tanswer\rCafé, or tea?\tTea\rPrice?\t1.50\r",
    "decomposed.csv": CSV.replace("é", "e\u0301"),
    **{f"{name}.csv": CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "fenced.jsonl": f"```json\n// export\n{LINES}\n```\n",
    "packed.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "western.csv.gz": gzip.compress(CSV.encode("cp1252"), mtime=0),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.json.XZ": lzma.compress(LINES.encode("utf-16")),
    "frames.jsonl.zst": b"".join(map(zstd, LINES.splitlines(keepends=True))),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": ROWS}),
    "lines.json": LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_rows(shown, name):
    assert shown(SAVED[name], name) == SHOWN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"question": oops}\n', "a.jsonl, line 3: invalid JSON"),
        ("a.jsonl", LINES * 2000 + "{,}\n" + LINES, "line 4001: invalid JSON"),
        ("a.jsonl", LINES + "7\n", "line 3: 7 is not a row"),
        ("a.jsonl", LINES + '{"question": "a", "answer": {"b": 1}}', "line 3: 'answer' holds .* not text"),
        ("a.jsonl", LINES + '{"question": "a", "answer": "\\ud83d"}', "line 3: .* surrogate"),
        ("a.json", json.dumps(ROWS)[:-1], "line 1: the file ends before its closing"),
        ("a.csv", CSV + "One, two,three\n", "line 4: the header has 2 columns but this row has 3"),
        ("a.csv", CSV + "a broken line\n", "line 4: the header has 2 columns but this row has 1"),
        ("a.csv", CSV + '"Open,a\nb,c\n', "line 4: a quoted cell is not closed"),
        ("a.csv", "question,Answer,answer\na,b,c\n", "line 1: two columns are named 'answer'"),
        ("a.csv", (CSV + "“Tea”,a\n").encode() + b"caf\xe9,a\n", "line 5: these bytes are not utf-8.* --encoding"),
        ("a.csv", CSV.encode() + b"caf\xc3", "line 4: these bytes are not utf-8"),
        ("a.txt", bytes(range(256)), "line 1: this does not look like text"),
        ("a.jsonl.zst", zstd(LINES * 99)[:-9], "cannot be read"),
        ("a.jsonl.xz", "not xz", "cannot be read"),
        ("a.arrow", arrow(pa.ipc.new_file)[:-9], "cannot be read"),
        ("a.csv", "messages\n" + "-" * 20_000, "line 2: 'messages' holds .* not a list"),
        ("a.csv", "messages\n[" + "-" * 20_000 + "1]", "line 2: 'messages' holds .* not a list"),
        ("a.csv", "question,answer\n", "no usable rows"),
        ("a.parquet", "not parquet", "a.parquet: cannot be read"),
        ("a.xlsx", "", "a.xlsx: unknown kind of file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused_with_its_place_and_cause(load, name, content, message):
    with pytest.raises(DataError, match=message):
        load(content, name)


def test_flags_settle_what_detection_cannot(shown):
    content = 'question~answer\n"Привет" is?~Hi\n'.encode("cp1251")
    flags = {"encoding": "cp1251", "separator": "~", "literal_quotes": True}
    assert shown(content, "a.csv", **flags) == ['"Привет" is?\n[[Hi</s>]]']


@pytest.mark.parametrize(
    ("content", "name", "letters"),
    [
        (CSV.encode("cp1252"), "Windows-1252", "é, or"),
        (CSV.encode() + b"caf\xe9,a\n", "Windows-1252", "Ã©, or"),
        ("question,answer\n Привет,a\n".encode("cp1251"), "Windows-1252", "Ïðèâåò"),
        ("question,answer\n今日は天気がいいですね。,散歩に行きましょう。\n".encode("shift_jis"), "cp932", "今日は"),
    ],
)
def test_an_assumed_encoding_is_announced_with_the_letters_that_it_gives(load, content, name, letters):
    line = load(content, "a.csv").summary().splitlines()[-1]
    assert line.startswith(f"files read as {name} (set --encoding")
    assert f"line 2, '{letters}" in line


@pytest.mark.parametrize(("first", "offset"), [("Tea", 5), ("Café", -1)], ids=["after ascii", "cut by the sample"])
def test_utf_8_is_read_beyond_the_first_mebibyte(load, tokenizer, first, offset):
    start = f'{{"text": "{first}"}}\n'.encode() + b"// The price of the tea is low.\n" * 2**15
    content = start[: 2**20 + offset - 2] + '\n"€é"'.encode()
    splits = load(content)
    assert tokenizer.batch_decode(splits.train[:]["input_ids"]) == [f"{first}</s>", "€é</s>"]
    assert "--encoding" not in splits.summary()


def test_an_empty_cell_is_dropped_and_the_word_null_is_text(load, shown, tmp_path):
    content = "question,answer\na,\nb,null\nc,NA\nd,007\n"
    assert shown(content, "a.csv") == ["b\n[[null</s>]]", "c\n[[NA</s>]]", "d\n[[007</s>]]"]
    summary = load(content, "a.csv", eval_data=None).summary()
    assert f"dropped, empty 'answer': 1 (first: {tmp_path / 'a.csv'}, line 2)" in summary
    assert "the word null or NaN: 1" in summary


def test_json_records_survive_the_edges_of_the_read_buffer(shown):
    texts = ["é😀" * size for size in (*range(1, 300), 20_000, 5)]
    content = json.dumps([{"text": text, "ok": True} for text in texts])
    assert shown(content, "a.json", max_length=10**6) == [f"[[{text}</s>]]" for text in texts]


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\nc"])]
)
def test_a_text_file_is_cut_by_its_unit(shown, unit, texts):
    assert shown("\na \r\n b\n \nc\n\n", "a.txt", text_unit=unit) == [f"[[{text}</s>]]" for text in texts]


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '\n{"text": "', "ab"), ("a.csv", 'text\n"', "a\n"), ("a.txt", "a\n", "ab")],
)
def test_an_oversized_record_is_refused_before_it_is_read(load, name, start, filler):
    content = (start + filler * 10_000_000).encode()
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="line 2: one record is longer than 1,000 characters"):
            load(content, name, max_record_chars=1000)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()


def test_a_folder_mixes_kinds_and_keeps_its_test_files_out_of_training(tmp_path, tokenizer):
    (tmp_path / "train-a.csv").write_text("Prompt,Completion\na,b\n")
    datasets.Dataset.from_list([{"question": "c", "answer": 4}]).to_parquet(tmp_path / "train-b.parquet")
    (tmp_path / "test.txt").write_text("held out")
    (tmp_path / "README.md").write_text("About")
    splits = load_supervised(DataArguments(data=str(tmp_path), eval_data=str(tmp_path)), tokenizer)
    assert tokenizer.batch_decode(splits.train[:]["input_ids"]) == ["a\nb</s>", "c\n4</s>"]
    assert tokenizer.batch_decode(splits.eval[:]["input_ids"]) == ["held out</s>"]


@pytest.mark.parametrize("saved", [True, False])
def test_hub_and_saved_data_sets_are_read_by_split(tmp_path, tokenizer, monkeypatch, saved):
    sets = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")})
    sets.save_to_disk(tmp_path)
    hub = {("owner/name", "main"): sets}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: hub[name, config][split])
    name = str(tmp_path) if saved else "owner/name"
    splits = load_supervised(DataArguments(data=name, eval_data=name, data_config="main"), tokenizer)
    assert [tokenizer.decode(rows[0]["input_ids"]) for rows in (splits.train, splits.eval)] == ["train</s>", "test</s>"]
    with pytest.raises(DataError, match="'other' split does not load"):
        load_supervised(DataArguments(data=name, data_split="other", data_config="main"), tokenizer)


@pytest.mark.parametrize("kind", ["numpy", "torch", "pandas", "arrow"])
def test_a_saved_format_does_not_change_the_rows(tmp_path, tokenizer, kind):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    datasets.Dataset.from_list([{"messages": turns, "weight": 1}] * 2).with_format(kind).save_to_disk(tmp_path)
    splits = load_supervised(DataArguments(data=str(tmp_path)), tokenizer)
    assert tokenizer.decode(splits.train[0]["input_ids"]) == "User:\nQ\nAssistant:\nA</s>\n"


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tokenizer, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", None)
    with pytest.raises(DataError, match="no such file or folder"):
        load_supervised(DataArguments(data="data/trian.jsonl"), tokenizer)
