"""Each recipe runs as a script, on a tiny local model, and its result is loaded without the plugin."""

import contextlib
import io
import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl import DPOTrainer  # noqa: F401  (imported once, before any fork)

from colo_plugin import recipe
from colo_plugin.config import ENVIRONMENT_VARIABLE
from colo_plugin.data import Collator, DataArguments, load_packed, load_supervised
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, saved_weights

RECIPES = Path(__file__).parents[2] / "recipes"
NAMES = ["finetune", "pretrain", "dpo", "accelerate_loop"]
SHORT = "--max_steps 3 --learning_rate 3e-3 --eval_rows 3 --sample_tokens 4 --max_length 128"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    vocabulary = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    job = Job(config=DECODER | dict(vocab_size=len(vocabulary), num_hidden_layers=2, tie_word_embeddings=True))
    on_ranks(1, lambda: job.model().save_pretrained(folder))
    return folder


def run(name, model, flags, num_ranks=1, **section):
    """The first rank's exit status or message, and what it printed."""

    def script():
        sys.argv = [name, "--model", str(model), *flags.split()]
        if num_ranks > 1:
            os.environ[ENVIRONMENT_VARIABLE] = json.dumps(section)
        status = 0
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")
            except SystemExit as stop:
                status = stop.code
        return status, output.getvalue()

    first, *others = on_ranks(num_ranks, script)
    assert all("Held-out" not in text for _, text in others)
    return first


def train(name, model, folder, flags="", num_ranks=2, **section):
    """The held-out losses that the recipe printed, and its samples."""
    status, text = run(name, model, f"{SHORT} --output_dir {folder} {flags}", num_ranks, **section)
    assert status == 0
    before, after = map(float, re.search(r"Held-out loss: (\S+) -> (\S+)\. ", text).groups())
    assert after < before
    assert text.count("--- sample") == 3
    return before, after, text[text.index("--- sample") : text.index("Held-out loss: ")]


def plain_loss(folder, loader=load_supervised, base=None):
    """The held-out loss of a saved result, by transformers and peft alone."""

    def measure():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model, info = AutoModelForCausalLM.from_pretrained(base or folder, output_loading_info=True)
        assert not any(info.values())
        model = PeftModel.from_pretrained(model, folder).merge_and_unload() if base else model
        rows = loader(DataArguments(eval_rows=3, max_length=128), tokenizer).eval
        return model(**Collator(tokenizer)(list(rows))).loss.item()

    return pytest.approx(on_ranks(1, measure)[0], abs=2e-4)


def test_finetune_prints_the_losses_of_the_model_it_loaded_and_of_the_one_it_saved(tiny, tmp_path):
    before, after, _ = train("finetune", tiny, tmp_path, tp_degree=2)
    assert (before, after) == (plain_loss(tiny), plain_loss(tmp_path))
    assert (tmp_path / "colo_memory.json").exists()


def test_a_resumed_run_ends_where_the_whole_run_did(tiny, tmp_path):
    whole = train("finetune", tiny, tmp_path / "whole", "--save_steps 2", num_ranks=1)
    flags = f"--resume_from_checkpoint {tmp_path}/whole/checkpoint-2 --learning_rate 0"  # the checkpoint has its own
    assert train("finetune", tiny, tmp_path / "resumed", flags, num_ranks=1) == whole


def test_pretrain_streams_isolated_documents_and_resumes(tiny, tmp_path):
    flags = "--streaming --isolate_documents --dataloader_num_workers 1 --gradient_checkpointing"
    whole = train("pretrain", tiny, tmp_path / "whole", f"{flags} --save_steps 2", zero_stage=3)
    flags += f" --resume_from_checkpoint {tmp_path}/whole/checkpoint-2"
    assert train("pretrain", tiny, tmp_path / "resumed", flags, zero_stage=3) == whole


def test_lora_saves_an_adapter_that_plain_peft_merges(tiny, tmp_path):
    _, after, _ = train("finetune", tiny, tmp_path, "--lora --gradient_checkpointing", zero_stage=3, placement="cpu")
    assert all("lora_" in name for name in saved_weights(tmp_path))
    assert after == plain_loss(tmp_path, base=tiny)


def test_load_in_4bit_trains_an_adapter_on_a_quantized_base(tiny, tmp_path):
    before, after, _ = train("finetune", tiny, tmp_path, "--load_in_4bit", tp_degree=2)
    assert all("lora_" in name for name in saved_weights(tmp_path))
    assert before != plain_loss(tiny)
    assert after < before


def test_muon_trains_and_leaves_its_state_with_the_owners(tiny, tmp_path):
    _, after, _ = train("finetune", tiny, tmp_path, "--muon --save_steps 3", zero_stage=3)
    assert after == plain_loss(tmp_path)
    saved = json.loads((tmp_path / "checkpoint-3/colo_optimizer.json").read_text())["parameters"]
    assert "momentum_buffer" in saved["model.layers.0.mlp.up_proj.weight"]["owned"]["state"]
    assert all("exp_avg" in piece["elementwise"] for piece in saved["model.embed_tokens.weight"]["pieces"])


def test_pretrain_learns_packed_rows(tiny, tmp_path):
    _, after, _ = train("pretrain", tiny, tmp_path, "--per_device_eval_batch_size 8", pp_degree=2)
    assert after == plain_loss(tmp_path, load_packed)


@pytest.mark.parametrize(("flags", "section"), [("", {"tp_degree": 2}), ("--lora", {"pp_degree": 2})])
def test_dpo_starts_level_with_its_reference_and_moves_away(tiny, tmp_path, flags, section):
    before, *_ = train("dpo", tiny, tmp_path, f"--gradient_accumulation_steps 2 {flags}", **section)
    assert before == pytest.approx(0.6931)
    assert plain_loss(tmp_path, base=tiny if flags else None).expected != plain_loss(tiny)


def test_the_loop_trains_like_plain_torch_under_every_kind_of_layout(tiny, tmp_path):
    # One step takes every row, so that the oracle need not know their order.
    rows = [{"question": f"{n} and {n}?", "answer": "ab" * n} for n in range(1, 9)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    (held := tmp_path / "held.json").write_text(json.dumps(rows[:3]))

    def oracle():
        tokenizer, model = AutoTokenizer.from_pretrained(tiny), AutoModelForCausalLM.from_pretrained(tiny)
        batch = Collator(tokenizer)(list(load_supervised(DataArguments(str(data), str(held)), tokenizer).train))
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 3)
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(tmp_path / "oracle")

    on_ranks(1, oracle)
    printed = []
    for key, value, batch in [("tp_degree", 2, 4), ("pp_degree", 2, 4), ("zero_stage", 3, 2)]:
        flags = f"--data {data} --eval_data {held} --per_device_train_batch_size {batch}"
        printed.append(train("accelerate_loop", tiny, tmp_path / key, flags, **{key: value}))
        assert_same_updates(saved_weights(tiny), saved_weights(tmp_path / key), saved_weights(tmp_path / "oracle"))
        assert printed[-1] == pytest.approx(printed[0], abs=2e-4)


@pytest.fixture
def weightless(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("name", NAMES)
def test_dry_runs_and_data_errors_need_no_weights(name, weightless, tmp_path):
    status, text = run(name, weightless, f"--dry_run --output_dir {tmp_path}/out")
    assert status == 0 and "--- row 1" in text and "ORDER:" in text and "train: " in text
    (data := tmp_path / "broken.jsonl").write_text('{"prompt": "a", "answer": "b"}\n{"prompt": oops}\n')
    message, _ = run(name, weightless, f"--data {data} --output_dir {tmp_path}/out")
    assert message.startswith("error: ") and "broken.jsonl" in message and "line 2" in message
    assert not (tmp_path / "out").exists()


def test_mistaken_flags_end_in_a_message(tiny, weightless, tmp_path):
    for model, flags, phrase in [
        (tmp_path / "nowhere", "", "--model"),
        (weightless, "", "model.safetensors"),
        (tiny, "--max_length 1", "--max_length"),
        (tiny, "--lora --lora_modules nothing", "nothing"),
        (tiny, f"--output_dir {tiny}/config.json", "is a file"),
    ]:
        message, _ = run("finetune", model, f"--output_dir {tmp_path}/out {flags}")
        assert message.startswith("error: ") and phrase in message


@pytest.mark.parametrize(
    ("gpu", "launch", "flags", "want"),
    [
        (None, "no", {}, None),
        ("new", "no", {}, "bf16"),
        ("old", "no", {}, "fp16"),
        ("new", "fp16", {}, "fp16"),
        ("new", "no", {"bf16": False}, None),
        ("new", "no", {"use_cpu": True}, None),
        (None, "fp16", {"bf16": True}, "bf16"),
    ],
)
def test_precision_follows_flags_then_the_launch_then_the_hardware(monkeypatch, gpu, launch, flags, want):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: gpu == "new")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launch)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    got = recipe.pick_precision(**{"bf16": None, "fp16": None, "use_cpu": False} | flags)
    assert got == {"bf16": want == "bf16", "fp16": want == "fp16"}
