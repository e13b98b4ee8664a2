"""TRL's trainers with their default settings, against themselves in one process."""

import functools
import tempfile
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
from datasets import Dataset, load_from_disk
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from colo_plugin import ColoPlugin
from colo_plugin.hf.models import trl_head
from colo_plugin.ops.tokens.shard import TokenShard
from colo_plugin.tensor import ColoTensor
from tests.oracle import each_layout
from tests.ranks import on_ranks
from tests.training import DECODER, VOCABULARY, Job, assert_same_updates, saved_weights, token_rows

JOB = Job(config=DECODER | dict(tie_word_embeddings=True))
LORA = dict(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
# The stock Trainer's own values for these depend on the number of replicas, so stock DDP is their oracle.
AVERAGED_BY_REPLICA = ("eval_loss", "train_loss")
CASES = {
    "sft": {},
    "sft packed": dict(packing=True, max_length=32),
    "sft in bf16": dict(bf16=True),
    "dpo": {},
    "dpo with lora": {},
    "dpo synced": dict(sync_ref_model=True, ref_model_sync_steps=1),
    "dpo precomputed": dict(precompute_ref_log_probs=True),
}


def make_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def make_rows(is_dpo, count):
    def row(ids):
        words = [f" w{token}" for token in ids]
        prompt, answer = "".join(words[:2]), "".join(words[2:])
        answers = {"chosen": answer, "rejected": "".join(words[:1:-1])} if is_dpo else {"completion": answer}
        return {"prompt": prompt} | answers

    return Dataset.from_list([row(item["input_ids"]) for item in token_rows(count, seed=count)])


def num_replicas(num_ranks, plugin):
    return num_ranks // plugin.get("tp_degree", 1) // plugin.get("pp_degree", 1) // plugin.get("cp_degree", 1)


def run_trainer(case, num_ranks, plugin):
    """Each rank's logged metrics, and the saved weights. Replicas share each batch, since TRL averages by batch."""
    is_dpo = case.startswith("dpo")
    batch_size = 4 // num_replicas(num_ranks, plugin or {})

    def run(folder):
        # Three steps logged every second leave some metrics for the closing log.
        args = dict(
            output_dir=str(folder), use_cpu=True, bf16=False, max_steps=3, logging_steps=2, learning_rate=1e-2,
            adam_epsilon=1e-2, per_device_train_batch_size=batch_size, per_device_eval_batch_size=batch_size,
            gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2, save_strategy="no", report_to=[],
            disable_tqdm=True,
        )  # fmt: skip
        load = functools.partial(AutoModelForCausalLM.from_pretrained, base_folder().name)
        # An equal reference, scored in other batches, would leave the first rewards' signs to rounding.
        extra = {"ref_model": load(rms_norm_eps=1e-2)} if "precomputed" in case else {}
        if plugin is not None:
            extra["plugins"] = [ColoPlugin(**{"tp_degree": 1} | plugin)]
        torch.manual_seed(0)
        trainer = (DPOTrainer if is_dpo else SFTTrainer)(
            load(),
            args=(DPOConfig if is_dpo else SFTConfig)(**args | CASES[case]),
            train_dataset=load_from_disk(folder / "train"),
            eval_dataset=load_from_disk(folder / "eval"),
            processing_class=make_tokenizer(),
            peft_config=peft.LoraConfig(**LORA) if "lora" in case else None,
            **extra,
        )
        trainer.train()
        trainer.save_model(str(folder / "final"))
        reference = getattr(trainer, "ref_model", None)
        parameters = list(reference.parameters()) if reference else []
        if plugin and plugin.get("placement"):  # these are in host memory
            parameters = [p for p in parameters if not isinstance(p, ColoTensor)]
        storages = [p.untyped_storage() for p in parameters]
        held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        return [metrics_of(row) for row in trainer.state.log_history], held

    base_folder()
    with tempfile.TemporaryDirectory() as name:
        for split, count in [("train", 80), ("eval", 8)]:  # TRL's ranks share precomputed scores through a file
            make_rows(is_dpo, count).save_to_disk(f"{name}/{split}")
        return on_ranks(num_ranks, run, Path(name)), saved_weights(Path(name) / "final")


def metrics_of(row):
    return {key: float(v) for key, v in row.items() if not key.endswith(("runtime", "second", "_gib", "flos"))}


@functools.cache
def base_folder():
    folder = tempfile.TemporaryDirectory()
    on_ranks(1, lambda: JOB.model().save_pretrained(folder.name))
    return folder


@functools.cache
def stock(case):
    return run_trainer(case, 1, None)


def check(case, num_ranks, plugin, slack=1):
    ((metrics, whole_reference),), want = stock(case)
    ranks, got = run_trainer(case, num_ranks, plugin)
    skipped = AVERAGED_BY_REPLICA if num_replicas(num_ranks, plugin) > 1 else ()

    def kept(rows):
        return [{key: value for key, value in row.items() if key not in skipped} for row in rows]

    for logged, reference in ranks:
        torch.testing.assert_close(kept(logged), kept(metrics), rtol=5e-4 * slack, atol=5e-5 * slack)
        assert reference <= 0.75 * whole_reference
    start = saved_weights(base_folder().name)
    assert_same_updates({key: start.get(key, value * 0) for key, value in want.items()}, got, want, 2e-3 * slack)


@each_layout()
@pytest.mark.parametrize("case", ["sft", "dpo"])
def test_updates_and_logged_metrics_equal_one_process(case, num_ranks, plugin):
    check(case, num_ranks, plugin)


@pytest.mark.parametrize(("case", "picks_labelled"), [("sft packed", False), ("dpo", True)])
def test_under_cp_each_rank_scores_its_own_tokens(case, picks_labelled, monkeypatch):
    def apply(function, hidden, *args):
        assert isinstance(hidden, TokenShard)
        return score(function, hidden, *args)

    score = trl_head._apply
    monkeypatch.setattr(trl_head, "_apply", apply)
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: picks_labelled)  # as it does on a GPU
    check(case, 2, dict(cp_degree=2, zero_stage=3))


@each_layout("tp", "pp", "zero3")
@pytest.mark.parametrize("case", ["sft packed", "dpo with lora"])
def test_packing_and_a_reference_with_its_adapters_off(case, num_ranks, plugin):
    check(case, num_ranks, plugin)


@pytest.mark.slow
@each_layout("tp", "pp", "zero3")
def test_the_reference_follows_the_policy(num_ranks, plugin):
    check("dpo synced", num_ranks, plugin)


def test_the_default_precision_works_over_both_model_axes():
    check("sft in bf16", 4, dict(tp_degree=2, pp_degree=2), slack=100)


def test_activation_offloading_turns_on_the_plugins_own_and_gradient_checkpointing(tmp_path):
    def run():
        args = SFTConfig(
            str(tmp_path), use_cpu=True, bf16=False, max_steps=1, save_strategy="no", report_to=[], **flags
        )
        plugin, rows = ColoPlugin(zero_stage=0), load_from_disk(tmp_path / "rows")
        trainer = SFTTrainer(JOB.model(), args, train_dataset=rows, processing_class=make_tokenizer(), plugins=[plugin])
        assert isinstance(trainer.maybe_activation_offload_context, nullcontext)
        assert not trainer.model.lm_head._forward_hooks
        trainer.train()
        assert trainer.colo.engine.statistics.last_step["device_to_host_bytes"]
        assert args.activation_offloading and not plugin._settings.offload_activations

    flags = dict(activation_offloading=True, gradient_checkpointing=False)
    make_rows(False, 8).save_to_disk(tmp_path / "rows")
    on_ranks(1, run)


def test_precomputed_reference_scores_under_stages_and_replicas():
    check("dpo precomputed", 4, dict(pp_degree=2, zero_stage=1))


def test_every_metric_of_two_replicas_equals_stock_ddp():
    logs = [[logged for logged, _ in run_trainer("sft", 2, plugin)[0]] for plugin in (dict(zero_stage=2), None)]
    torch.testing.assert_close(*logs, rtol=5e-4, atol=5e-5)


def test_scores_precomputed_with_the_policy_come_from_the_sharded_model(tmp_path):
    def run(extra):
        args = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, precompute_ref_log_probs=True)
        rows = load_from_disk(tmp_path / str(len(extra)))
        trainer = DPOTrainer(base, args=args, train_dataset=rows, processing_class=make_tokenizer(), **extra)
        assert args.model_init_kwargs == (
            {"device_map": None} if extra and not torch.distributed.is_initialized() else None
        )
        return list(trainer.train_dataset["ref_chosen_logps"]), len(trainer.model.lm_head.weight)

    base = base_folder().name
    for name in "01":
        make_rows(True, 8).save_to_disk(tmp_path / name)
    ((want, _),) = on_ranks(1, run, {})
    for scores, num_rows in on_ranks(2, run, {"plugins": [ColoPlugin(tp_degree=2)]}):
        assert scores == pytest.approx(want, rel=1e-4)
        assert num_rows < VOCABULARY
    on_ranks(1, run, {"plugins": [ColoPlugin(zero_stage=0)]})
