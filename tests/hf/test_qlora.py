import copy
import functools

import bitsandbytes as bnb
import peft
import pytest
import torch

from colo_plugin import gather_model, lazy_loading
from colo_plugin.checkpoint.files import CheckpointError
from colo_plugin.hf.sharing import sharded_form
from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor_parallel.region import Mode
from tests.four_bit import NF4, UNEVEN, FourBitJob, qlora
from tests.oracle import Oracle, each_layout
from tests.training import assert_fails_everywhere, assert_same_updates, pad, saved_weights, token_rows, train

BATCH = pad(token_rows(2, seed=1))
GPT2 = dict(n_embd=96, n_layer=2, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def logits(model):
    with torch.no_grad():
        return model.train()(**BATCH).logits  # in eval mode, bitsandbytes rounds to bfloat16 on some CPUs


def quantized_state(model):
    state = model.state_dict()
    names = [name for name in state if ".base_layer.weight" in name]
    return {name: realize(state[name]).view(torch.uint8).clone() for name in names}


def after_gathering(trainer):
    before = logits(trainer.model)
    gather_model(trainer.model)
    layer = next(module for module in trainer.model.modules() if isinstance(module, bnb.nn.Linear4bit))
    assert type(layer.weight) is bnb.nn.Params4bit
    return before, logits(trainer.model), quantized_state(trainer.model)


def prepared_for_kbit(model):
    return qlora()(peft.prepare_model_for_kbit_training(model))


JOBS = {
    "nf4": FourBitJob(after=after_gathering, edit=prepared_for_kbit),
    "stored": FourBitJob(after=after_gathering, is_stored=True),
    "fp4 in float storage": FourBitJob(
        after=after_gathering, quantization=dict(bnb_4bit_quant_storage=torch.float32), is_lazy=False
    ),
    "dora": FourBitJob(edit=qlora(use_dora=True)),
    "gpt2": FourBitJob("gpt2", GPT2, edit=qlora(bias="all")),
    "head too": FourBitJob(quantization=NF4 | dict(llm_int8_skip_modules=["q_proj"])),
}


@functools.cache
def oracle(name):
    return Oracle(JOBS[name])


@each_layout()
def test_adapters_train_like_stock_and_the_base_comes_back_bit_for_bit(num_ranks, plugin):
    oracle("nf4").check(num_ranks, **plugin)


@pytest.mark.parametrize(
    ("name", "num_ranks", "plugin"),
    [
        ("nf4", 4, dict(tp_degree=2, zero_stage=3, placement="cpu", sequence_parallel=True)),
        ("stored", 2, dict(tp_degree=2)),
        ("fp4 in float storage", 3, dict(tp_degree=3)),
        ("dora", 2, dict(tp_degree=2)),
        ("gpt2", 2, dict(tp_degree=2)),
        ("head too", 2, dict(pp_degree=2)),
    ],
)
def test_other_bases_and_adapters(name, num_ranks, plugin):
    oracle(name).check(num_ranks, **plugin)


def test_it_resumes_on_another_layout_and_loads_with_plain_peft(tmp_path):
    job = FourBitJob(args=dict(save_strategy="steps", save_steps=2), after=lambda trainer: logits(trainer.model))
    _, want, start = Oracle(job).run
    train(job, 2, dict(zero_stage=3), tmp_path)
    ranks, got = train(job, 2, dict(tp_degree=2), tmp_path, resume=str(tmp_path / "checkpoint-2"))
    assert_same_updates(start, got, want)

    def load():
        return logits(peft.PeftModel.from_pretrained(job.load(job.base.name, quantizes=True), tmp_path / "final"))

    torch.testing.assert_close(job.launch(1, load)[0], ranks[0]["after"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["nf4", "stored"])
def test_no_weight_is_read_before_it_is_sharded_and_a_rank_keeps_half_of_the_4_bits(name, tmp_path):
    def run():
        trainer = JOBS[name].make_trainer(tmp_path, 2, dict(zero_stage=3))
        layers = [module for module in trainer.model.modules() if isinstance(module, bnb.nn.Linear4bit)]
        assert all(isinstance(layer.weight, Deferred) for layer in layers)
        trainer.train()
        parts = [part for layer in layers for name, part in layer.named_parameters() if name != "bias"]
        assert {part.dtype for part in parts} == {torch.uint8}
        num_weights = sum(layer.in_features * layer.out_features for layer in layers)
        return 8 * sum(part.to_local().numel() for part in parts) / num_weights

    # The table of the scales, 1 KiB a matrix, counts in so small a model.
    assert all(2 < bits < 2.5 for bits in JOBS[name].launch(2, run))


@pytest.mark.parametrize("name", ["nf4", "stored"])
def test_a_postponed_model_works_before_it_is_sharded(name, tmp_path):
    def run():
        with lazy_loading():
            model = JOBS[name].model().to("cpu")
        want = JOBS[name].model()
        assert not any(vars(module).get("support_avx512bf16_for_cpu") for module in model.modules())
        assert model.get_nb_trainable_parameters() == want.get_nb_trainable_parameters()
        torch.testing.assert_close(logits(copy.deepcopy(model)), logits(want), rtol=0, atol=0)
        torch.testing.assert_close(quantized_state(model), quantized_state(want), rtol=0, atol=0)
        model.unload().save_pretrained(tmp_path / "got", save_original_format=False)
        want.unload().save_pretrained(tmp_path / "want", save_original_format=False)
        torch.testing.assert_close(saved_weights(tmp_path / "got"), saved_weights(tmp_path / "want"), rtol=0, atol=0)

    JOBS[name].launch(1, run)


def test_blocks_stay_split_under_tp_and_the_compute_dtype_is_kept(tmp_path):
    job = FourBitJob(quantization=NF4 | dict(bnb_4bit_compute_dtype=torch.bfloat16))

    def run(num_ranks, plugin):
        trainer = job.make_trainer(tmp_path, num_ranks, plugin)
        model = trainer.accelerator.prepare(trainer.model)
        if plugin:
            assert Mode.GATHERED not in {region.mode for region in sharded_form(model).regions}
        return logits(model), num_ranks == 1 and logits(copy.deepcopy(model))

    ((want, _),) = job.launch(1, run, 1, None)
    (got,) = job.launch(1, run, 1, dict(placement="cpu"))
    torch.testing.assert_close(got, (want, want), rtol=1e-5, atol=1e-5)
    for got, _ in job.launch(2, run, 2, dict(tp_degree=2)):
        assert (got - want).norm() < 0.03 * want.norm()


def test_what_would_change_or_save_the_sharded_base_is_refused(tmp_path):
    def run():
        trainer = JOBS["stored"].make_trainer(tmp_path, 1, {})
        trainer.train()
        with pytest.raises(ValueError, match="gather_model"):
            trainer.model.merge_adapter()
        with pytest.raises(CheckpointError, match="default options"):
            trainer.model.get_base_model().save_pretrained(tmp_path / "base", save_original_format=False)
        before = logits(trainer.model)
        merged = trainer.model.merge_and_unload()
        assert (logits(merged) - before).norm() < 0.5 * before.norm()

    JOBS["stored"].launch(1, run)


@pytest.mark.parametrize(
    ("job", "phrases"),
    [
        (FourBitJob(quantization=dict(load_in_4bit=False, load_in_8bit=True)), ("load_in_8bit", "bf16")),
        (FourBitJob(config=UNEVEN | dict(intermediate_size=65)), ("down_proj", "odd", "llm_int8_skip_modules")),
    ],
    ids=["8-bit", "odd width"],
)
def test_other_quantization_is_refused_on_every_rank(job, phrases):
    assert_fails_everywhere(job, 2, *phrases, zero_stage=3)


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = qlora()(model)

    def forward(self, input_ids, attention_mask, labels=None):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


@pytest.mark.parametrize("async_save", [False, True])
def test_a_scripts_own_module_saves_the_base_as_stock_does_and_resumes(tmp_path, async_save):
    job = FourBitJob(edit=Wrapper, args=dict(save_strategy="steps", save_steps=2))
    _, want = train(job, folder=tmp_path / "stock")
    train(job, 2, dict(tp_degree=2, async_save=async_save), tmp_path)
    saved, stock = saved_weights(tmp_path / "checkpoint-2"), saved_weights(tmp_path / "stock/checkpoint-2")
    torch.testing.assert_close(saved, stock, rtol=1e-4, atol=1e-5)
    _, got = train(job, 2, dict(pp_degree=2), tmp_path, resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_the_plugins_own_device_map_leaves_no_layer_unquantized():
    job = FourBitJob(quantization=NF4 | dict(llm_int8_enable_fp32_cpu_offload=True))

    def run():
        with lazy_loading():
            return sum(isinstance(module, bnb.nn.Linear4bit) for module in job.model().modules())

    assert job.launch(1, run) == [7 * UNEVEN["num_hidden_layers"]]


def test_a_saved_adapter_is_put_on_a_base_that_stays_in_its_files(tmp_path):
    job = JOBS["nf4"]

    def run():
        job.model().save_pretrained(tmp_path)
        with lazy_loading():
            model = peft.PeftModel.from_pretrained(job.load(job.base.name, quantizes=True), tmp_path)
        return {isinstance(m.weight, Deferred) for m in model.modules() if isinstance(m, bnb.nn.Linear4bit)}

    assert job.launch(1, run) == [{True}]


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [dict(zero_stage=3), dict(tp_degree=2, sequence_parallel=True)], ids=str)
def test_bfloat16_trains_like_stock(plugin):
    quantization = NF4 | dict(bnb_4bit_compute_dtype=torch.bfloat16)
    job = FourBitJob(args=dict(bf16=True), dtype=torch.bfloat16, quantization=quantization, edit=prepared_for_kbit)
    Oracle(job).check(2, slack=50, **plugin)


@pytest.mark.slow
def test_asking_to_compile_trains_the_same():
    _, want, start = oracle("stored").run
    _, got = train(FourBitJob(is_stored=True, args=dict(torch_compile=True)), 1, dict(placement="cpu"))
    assert_same_updates(start, got, want)


@pytest.mark.slow
@each_layout("tp", "zero3")
def test_it_generates_what_stock_does(num_ranks, plugin):
    prompt = BATCH["input_ids"][:1, :4]
    job = FourBitJob(after=lambda trainer: trainer.model.generate(input_ids=prompt, max_new_tokens=6))
    Oracle(job).check(num_ranks, **plugin)
