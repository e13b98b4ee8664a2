"""Splitting, truncating, packing and batching. All data is model-written."""

from dataclasses import fields

import pytest
from transformers import HfArgumentParser, TrainingArguments

from colo_plugin.data import Collator, DataArguments, DataError, load_packed, load_preferences, load_supervised


def numbered(count):
    return [{"question": f"Q{number}", "answer": "A"} for number in range(count)]


@pytest.mark.parametrize(("count", "asked", "held"), [(2, None, 1), (59, None, 5), (2500, None, 32), (20, 15, 15)])
def test_each_row_lands_in_exactly_one_split(load, tokenizer, count, asked, held):
    splits = load(numbered(count), eval_data=None, eval_rows=asked)
    texts = tokenizer.batch_decode(splits.train[:]["input_ids"] + splits.eval[:]["input_ids"])
    assert len(splits.eval) == held
    assert sorted(texts) == sorted(f"Q{number}\nA</s>" for number in range(count))
    assert [text + "A</s>" for text in tokenizer.batch_decode(splits.sample_prompts)] == texts[-held:][:3]


def test_holding_out_every_row_is_refused(load):
    with pytest.raises(DataError, match="holding out 1 of 1 usable rows"):
        load(numbered(1), eval_data=None)


@pytest.mark.parametrize("loader", [load_supervised, load_preferences])
def test_the_sample_is_the_same_on_every_call_and_nothing_is_printed(tokenizer, capfd, loader):
    first, second = (loader(DataArguments(), tokenizer) for _ in range(2))
    assert (len(first.train), len(first.eval)) == (480, 32)
    assert (first.train[:], first.eval[:]) == (second.train[:], second.eval[:])
    assert capfd.readouterr() == ("", "")


def test_a_cut_answer_is_counted_and_a_lost_one_is_dropped(load, shown, tmp_path):
    rows = [{"question": q, "answer": a} for q, a in [("Q", "A"), ("Q", "ABCDEF"), ("Four", "A"), ("Q", "AB")]]
    assert shown(rows, max_length=5) == ["Q\n[[A</s>]]", "Q\n[[ABC]]", "Q\n[[AB</s>]]"]
    (tmp_path / "eval.txt").write_text("ab")
    assert load(rows, max_length=5, eval_data=str(tmp_path / "eval.txt")).summary().splitlines() == [
        "train: 3 rows, 14 tokens, 8 trained, longest 5",
        "eval: 1 rows, 3 tokens, 3 trained, longest 3",
        f"truncated to --max_length 5: 1 (first: {tmp_path / 'data.jsonl'}, line 2)",
        f"dropped, the prompt fills --max_length 5: 1 (first: {tmp_path / 'data.jsonl'}, line 3)",
    ]


def test_packing_joins_documents_and_cuts_none_short(shown):
    assert shown("abcdef\ngh\n", "a.txt", loader=load_packed, max_length=4) == ["[[abcd]]", "[[ef</s>g]]", "[[h</s>]]"]


def test_packing_keeps_every_token_of_a_corpus_of_many_batches(load, tokenizer):
    lines = [f"{number:05}" for number in range(3000)]
    rows = load("\n".join(lines), "a.txt", loader=load_packed, max_length=8).train[:]["input_ids"]
    assert {len(row) for row in rows} == {8}
    assert "".join(tokenizer.batch_decode(rows)) == "".join(line + "</s>" for line in lines)


@pytest.mark.parametrize(("pad_token", "pad"), [(None, 0), ("</s>", 0), ("<end>", 2)])
def test_the_collator_masks_padding_but_never_a_real_end_token(make_tokenizer, pad_token, pad):
    rows = [{"input_ids": [5, 6, 0], "labels": [-100, 6, 0]}, {"input_ids": [7, 0], "labels": [-100, 0]}]
    batch = Collator(make_tokenizer(pad_token=pad_token))(rows)
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 6, 0], [7, 0, pad]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[-100, 6, 0], [-100, 0, -100]],
    }


def test_flags_parse_and_do_not_clash_with_the_trainers():
    assert not {f.name for f in fields(DataArguments)} & {f.name for f in fields(TrainingArguments)}
    flags = ["--dry_run", "--separator", "tab", "--eval_rows", "4"]
    (args,) = HfArgumentParser(DataArguments).parse_args_into_dataclasses(flags)
    assert (args.dry_run, args.separator, args.eval_rows) == (True, "\t", 4)


def test_wrong_flags_are_reported_together():
    with pytest.raises(DataError, match=r"(?s)--max_length is 0.*--text_unit is 'page'"):
        DataArguments(max_length=0, text_unit="page")
