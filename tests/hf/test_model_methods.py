"""A script's own `save_pretrained`, learned prompts, and methods that change a model."""

import os

import peft
import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from transformers import LlamaForCausalLM, TrainerCallback

from colo_plugin import ColoPlugin, gathered
from colo_plugin.tensor_parallel.region import Mode
from tests.adapters import import_peft_fully
from tests.oracle import Oracle, each_layout
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, pad, saved_weights, token_rows, train

SHALLOW = DECODER | dict(num_hidden_layers=2)
BATCH = pad(token_rows(2, seed=1))


def setup_module():
    import_peft_fully()


class WithValueHead(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm
        self.value = nn.Linear(lm.config.hidden_size, 16)

    def forward(self, input_ids):
        return self.value(self.lm.model(input_ids).last_hidden_state)

    def save_pretrained(self, folder):
        self.lm.save_pretrained(folder)
        torch.save([self.value.state_dict(), self.lm.lm_head.weight.detach()], folder / "own.pt")


@each_layout("tp", "pp", "placement")
def test_a_wrappers_own_save_runs_on_whole_weights(num_ranks, plugin, tmp_path):
    def run():
        want = WithValueHead(Job(config=SHALLOW).model())
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)])
        model = accelerator.prepare(WithValueHead(Job(config=SHALLOW).model()))
        assert all(region.mode != Mode.GATHERED for region in accelerator.colo.models[model].regions)
        model.save_pretrained(tmp_path / "own")
        model.lm.save_pretrained(tmp_path / "inner", state_dict=model.lm.state_dict())
        model.lm.save_pretrained(tmp_path / "variant", variant="best")
        model.lm.save_pretrained(tmp_path / "given", state_dict={"model.norm.weight": torch.zeros(48)})
        doubled = {name: 2 * value.detach() for name, value in model.lm.named_parameters()}
        model.lm.save_pretrained(tmp_path / "doubled", state_dict=doubled)
        with gathered(model):
            if not int(os.environ.get("RANK", 0)):
                model.save_pretrained(tmp_path / "lent")
        return want.lm.state_dict(), want.value.state_dict()

    weights, value = on_ranks(num_ranks, run)[0]
    for name in ("own", "inner", "variant", "lent"):
        torch.testing.assert_close(saved_weights(tmp_path / name), weights)
    torch.testing.assert_close(saved_weights(tmp_path / "doubled"), {key: 2 * x for key, x in weights.items()})
    assert (tmp_path / "variant/model.best.safetensors").exists()
    torch.testing.assert_close(saved_weights(tmp_path / "given"), {"model.norm.weight": torch.zeros(48)})
    torch.testing.assert_close(torch.load(tmp_path / "own/own.pt"), [value, weights["lm_head.weight"]])


class SavesWhatTrains(LlamaForCausalLM):
    def save_pretrained(self, folder, state_dict=None, **options):
        trained = {name: value.detach() for name, value in self.named_parameters() if value.requires_grad}
        super().save_pretrained(folder, state_dict=trained, **options)


def test_the_trainer_saves_through_a_subclass_and_resumes(tmp_path):
    def edit(model):
        model.__class__ = SavesWhatTrains
        model.model.layers[0].requires_grad_(False)
        return model

    job = Job(config=SHALLOW, edit=edit, args=dict(save_strategy="steps", save_steps=2))
    _, want = train(job)
    train(job, 2, dict(tp_degree=2), tmp_path)
    _, got = train(job, 1, {}, resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)


def learning(kind, **options):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
    return Job(config=SHALLOW, edit=lambda model: peft.get_peft_model(model, config))


PROMPT = Oracle(learning(peft.PromptTuningConfig))


def test_prompt_tuning_trains_like_one_process():
    PROMPT.check(2, pp_degree=2)


def test_prompt_tuning_resumes(tmp_path):
    job = learning(peft.PromptTuningConfig)
    job.args = dict(save_strategy="steps", save_steps=2)
    train(job, 2, dict(zero_stage=3), tmp_path)
    _, got = train(job, 1, dict(placement="cpu"), resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(got, PROMPT.run[1], rtol=1e-3, atol=1e-5)


def test_prefix_tuning_through_an_mlp_trains_under_tp_and_is_refused_a_pipeline():
    job = learning(peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=16)
    Oracle(job).check(2, tp_degree=2)
    assert_fails_everywhere(job, 2, "PrefixTuningConfig", "instead of pp_degree", pp_degree=2)


def reparametrized(model):
    first, second = model.model.layers
    parametrizations.weight_norm(first.self_attn.q_proj)
    parametrizations.spectral_norm(first.mlp.down_proj)
    prune.l1_unstructured(second.mlp.up_proj, "weight", 0.5)
    prune.l1_unstructured(model.lm_head, "weight", 0.5)
    return model


REPARAMETRIZED = Oracle(Job(config=SHALLOW, edit=reparametrized, args=dict(max_steps=2)))


def test_weight_norm_spectral_norm_and_pruning_train_like_one_process():
    REPARAMETRIZED.check(2, tp_degree=2, placement="cpu")
    REPARAMETRIZED.check(2, pp_degree=2)


class Reparametrizing(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 1:
            prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
            parametrize.register_parametrization(model.model.layers[1].mlp.up_proj, "weight", nn.Tanh())


def test_reparametrizing_during_training_is_right_in_one_process_and_refused_once_split():
    job = Job(config=SHALLOW, options=dict(callbacks=[Reparametrizing()]))
    (stock,), want = train(job)
    (result,), got = train(job, 1, {})
    torch.testing.assert_close((result, got), (stock, want), rtol=1e-3, atol=1e-5)
    assert_fails_everywhere(job, 2, "up_proj.weight", "gathered", tp_degree=2)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM"))


@torch.no_grad()
def merged_loss(trainer):
    model = trainer.model.eval()
    model.merge_adapter()
    with_merged = model(**BATCH).loss
    model.unmerge_adapter()
    return with_merged, model(**BATCH).loss


def restructure(trainer):
    losses = merged_loss(trainer)
    trainer.save_model(f"{trainer.args.output_dir}/final")
    trainer.save_model = lambda folder: None
    if trainer.is_world_process_zero():
        model = trainer.model.merge_and_unload()
        model.resize_token_embeddings(60)
        torch.testing.assert_close(model.lm_head.weight.shape, (60, 48))
        model.resize_token_embeddings(67, mean_resizing=False)
        assert not any("lora" in name for name in model.state_dict())
    return losses


def test_where_nothing_is_split_the_main_process_alone_may_merge_and_resize():
    Oracle(Job(config=SHALLOW, edit=lora, after=restructure, args=dict(max_steps=1))).check(2, zero_stage=1)


def test_in_one_process_a_trained_model_may_grow_and_train_again():
    def grow(trainer):
        trainer.model.resize_token_embeddings(70, mean_resizing=False)
        trainer.model.add_adapter(peft.LoraConfig(r=4, init_lora_weights=False))
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train()

    job = Job(config=SHALLOW, after=grow, args=dict(max_steps=1))
    torch.testing.assert_close(train(job, 1, dict(placement="cpu")), train(job), rtol=1e-3, atol=1e-5)


def test_adapters_merge_and_unmerge_while_sharded():
    Oracle(Job(config=SHALLOW, edit=lora, after=merged_loss, args=dict(max_steps=1))).check(2, tp_degree=2)
