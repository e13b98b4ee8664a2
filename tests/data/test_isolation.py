"""Packed documents that do not attend to each other. All data is model-written."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils.data import Subset

from colo_plugin.data import Collator, load_packed
from tests.training import DECODER, Job, assert_fails_everywhere, assert_same_updates, starting_weights, train

TEXT = "\n".join(["One.", "A second one", "Three", "Now a document of two rows or more.", "Five", "And six"])
STEP = dict(max_steps=2, per_device_train_batch_size=4, gradient_accumulation_steps=1)


@pytest.fixture
def job(load, tokenizer):
    rows = load(TEXT, "a.txt", loader=load_packed, max_length=20, isolate_documents=True).train
    assert [len(row["input_ids"]) for row in rows] == [20, 20, 20, 13]
    config = DECODER | dict(vocab_size=len(tokenizer), num_hidden_layers=2)
    return Job(config=config, rows=rows, args=STEP, options=dict(data_collator=Collator(tokenizer)))


def test_a_documents_first_token_is_not_trained(shown):
    rows = shown("abc\nde\n", "a.txt", loader=load_packed, max_length=6, isolate_documents=True)
    assert rows == ["a[[bc</s>]]d[[e]]"]


@pytest.mark.parametrize("plugin", [dict(tp_degree=2), dict(pp_degree=2), dict(cp_degree=2, zero_stage=3)])
def test_packed_rows_train_as_stock_does_on_each_document_alone(job, plugin):
    documents = []
    for row in job.rows:
        starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
        documents += [{"input_ids": row["input_ids"][a:b]} for a, b in pairwise([*starts, None])]
    _, want = train(replace(job, rows=documents, args=STEP | dict(per_device_train_batch_size=len(documents))))
    _, got = train(job, 2, plugin)
    assert_same_updates(starting_weights(job), got, want)


@pytest.mark.parametrize(
    ("family", "config"),
    [("bloom", dict(hidden_size=32, n_head=4)), ("lfm2", DECODER | dict(layer_types=["conv", "full_attention"] * 2))],
)
def test_a_model_that_would_join_the_documents_is_refused(job, tokenizer, family, config):
    job = replace(job, family=family, config=config | dict(vocab_size=len(tokenizer)))
    assert_fails_everywhere(job, 2, "--isolate_documents", "remove the flag", zero_stage=3)


def test_a_small_leak_is_refused_in_half_precision_and_through_a_subset(job, tokenizer):
    sizes = dict(layer_types=["conv", "full_attention"], initializer_range=0.02, hidden_size=128)
    rows = Subset(job.rows.map(lambda row: row), range(4))
    job = replace(job, family="lfm2", config=job.config | sizes, rows=rows, args=STEP | dict(bf16=True))
    assert_fails_everywhere(job, 1, "would still see the one before it")


def test_a_collator_that_adds_a_mask_or_drops_the_positions_is_refused(job, tokenizer):
    def masking(rows):
        batch = Collator(tokenizer)(rows)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    assert_fails_everywhere(replace(job, options=dict(data_collator=masking)), 1, "would still see")
    assert_fails_everywhere(replace(job, options={}), 1, "position_ids do not reach the model")


def test_the_rounding_of_experts_is_no_leak(job):
    experts = dict(num_local_experts=4, num_experts_per_tok=2)
    job = replace(job, family="mixtral", config=job.config | experts, args=STEP | dict(bf16=True))
    ranks, _ = train(job, 2, dict(ep_degree=2, zero_stage=1))
    assert len(ranks[0]["loss"]) == 2
