"""A lazily loaded model behaves as an ordinary one, whatever a script does to it, and stays unread where it can."""

import copy
import io
import tempfile
from dataclasses import dataclass

import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from colo_plugin import lazy_loading
from colo_plugin.tensor.on_disk import OnDisk
from tests.ranks import on_ranks
from tests.training import DECODER, VOCABULARY, Job, assert_same_updates, saved_weights, train

MODELS = {
    "tied": Job(config=DECODER | dict(tie_word_embeddings=True)),
    "mixtral": Job("mixtral", DECODER | dict(num_local_experts=4, num_hidden_layers=2)),
}
TOKENS = [[5, 9, 4, 22, 7]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    on_ranks(1, lambda: [job.model().bfloat16().save_pretrained(root / name) for name, job in MODELS.items()])
    return {name: root / name for name in MODELS}


def load(folder, is_lazy, dtype=torch.float32):
    torch.manual_seed(0)
    if not is_lazy:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with lazy_loading():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def share_unread(model):
    large = [p for name, p in model.named_parameters() if p.dim() > 1 and "lora_" not in name]
    return sum(isinstance(p, OnDisk) and p.source.pinned is None for p in large) / len(large)


def add_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


def resize(model):
    model.resize_token_embeddings(VOCABULARY + 5)
    return model


def train_a_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    optimizer.step()
    return model


def train_after_inference(model):
    with torch.inference_mode():
        model.generate(torch.tensor(TOKENS), max_new_tokens=2)
    return train_a_step(model)


def edit_in_every_way(model):
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data[0] = 1
    attention.k_proj.weight.detach()[1].zero_()
    torch.nn.init.normal_(attention.v_proj.weight)
    attention.o_proj.weight.data = model.model.layers[1].self_attn.o_proj.weight.data * 2
    model.state_dict()["model.embed_tokens.weight"].mul_(0.5)
    return model


def edit_the_original_of_a_copy(model):
    twin = copy.deepcopy(model)
    edit_in_every_way(model)
    return twin


def edit_a_copy(model):
    edit_in_every_way(copy.deepcopy(model))
    return model


def restore_a_snapshot(model):
    snapshot = {name: value.clone() for name, value in model.state_dict().items()}
    edit_in_every_way(model).load_state_dict(snapshot)
    return model


def save_and_reload(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))


def pickle_the_state(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    edit_in_every_way(model).load_state_dict(torch.load(file, weights_only=True))
    return model


def look(model):
    assert model.num_parameters() and model.get_memory_footprint() and model.state_dict() and repr(model)
    model.requires_grad_(False).train().zero_grad()
    model.gradient_checkpointing_enable()
    model.tie_weights()
    return model.eval()


# Each with the least share of the large weights that must stay unread.
HABITS = {
    "look": (look, 1),
    "same device": (lambda model: model.to("cpu").cpu(), 1),
    "casts": (lambda model: model.half().to(torch.float32), 1),
    "deepcopy": (copy.deepcopy, 1),
    "lora": (add_lora, 1),
    "merged lora": (lambda model: add_lora(model).merge_and_unload(), 0.6),
    "resize": (resize, 0.8),
    "edits": (edit_in_every_way, 0.5),
    "edit the original of a copy": (edit_the_original_of_a_copy, 1),
    "edit a copy": (edit_a_copy, 1),
    "snapshot": (restore_a_snapshot, 0),
    "step": (train_a_step, 0),
    "step after inference": (train_after_inference, 0),
    "save_pretrained": (save_and_reload, 0),
    "torch.save": (pickle_the_state, 0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["cast", "as stored"])
@pytest.mark.parametrize("name", MODELS)
def test_lazy_model_survives_what_scripts_do(folders, name, dtype):
    def job():
        for habit, (act, least_unread) in HABITS.items():
            want = act(load(folders[name], False, dtype))
            got = act(load(folders[name], True, dtype))
            assert share_unread(got) >= least_unread, habit
            for (key, ours), (stock_key, stock) in zip(got.named_parameters(), want.named_parameters(), strict=True):
                assert (key, ours.requires_grad, ours.dtype) == (stock_key, stock.requires_grad, stock.dtype), habit
                assert isinstance(ours, torch.nn.Parameter) and torch.equal(ours, stock), (habit, key)
            assert torch.equal(got(torch.tensor(TOKENS)).logits, want(torch.tensor(TOKENS)).logits), habit

    on_ranks(1, job)


@dataclass
class Pretrained(Job):
    folder: object = None
    is_lazy: bool = False

    def model(self):
        return self.edit(load(self.folder, self.is_lazy))


@pytest.mark.parametrize(
    ("name", "edit", "plugin"),
    [
        ("tied", resize, dict(tp_degree=2)),
        ("tied", add_lora, dict(pp_degree=2)),
        ("tied", edit_in_every_way, dict(zero_stage=3, placement="cpu")),
        ("mixtral", copy.deepcopy, dict(tp_degree=2)),
    ],
)
def test_lazy_model_trains_like_a_loaded_one(folders, tmp_path, name, edit, plugin):
    on_ranks(1, lambda: edit(load(folders[name], False)).save_pretrained(tmp_path))
    _, want = train(Pretrained(folder=folders[name], edit=edit))
    _, got = train(Pretrained(folder=folders[name], edit=edit, is_lazy=True), 2, plugin)
    assert_same_updates(saved_weights(tmp_path), got, want)


def test_sharding_never_loads_a_whole_weight_and_earlier_aliases_keep_their_values(folders, tmp_path):
    def job():
        trainer = Pretrained(folder=folders["tied"], is_lazy=True).make_trainer(tmp_path, 2, dict(tp_degree=2))
        before = trainer.model.state_dict()
        trainer.train()
        large = {key: value for key, value in before.items() if value.dim() > 1}
        assert all(isinstance(value, OnDisk) and value.source.pinned is None for value in large.values())
        stock = load(folders["tied"], False).state_dict()
        assert all(torch.equal(value, stock[key]) for key, value in large.items())

    on_ranks(2, job)


@pytest.mark.parametrize("plugin", [dict(tp_degree=2), dict(pp_degree=2), dict(zero_stage=3)], ids=["tp", "pp", "zero"])
def test_model_that_is_already_in_memory_is_freed_as_it_is_sharded(tmp_path, plugin):
    def job():
        trainer = Job().make_trainer(tmp_path, 2, plugin)
        originals = {name: StorageWeakRef(p.untyped_storage()) for name, p in trainer.model.named_parameters()}
        trainer.accelerator.prepare_model(trainer.model)
        return [name for name, storage in originals.items() if not storage.expired()]

    assert on_ranks(2, job) == [[], []]
