"""What a loop's `save_state` and `load_state` keep, and what its hooks get. Each script runs on stock too."""

import copy
import time
from types import SimpleNamespace

import peft
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from colo_plugin import ColoPlugin
from colo_plugin.hf.accelerator import attendance, state_models
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, pad, token_rows

JOB = Job(config=DECODER | dict(num_hidden_layers=2))


def make_accelerator(plugin):
    return Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)] if plugin else None)


def prepare(accelerator, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return accelerator.prepare(model, torch.optim.AdamW(trained, lr=1e-2, eps=1e-2))


def step(accelerator, model, *optimizers, seed=0):
    accelerator.backward(model(**pad(token_rows(2, seed))).loss)
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def weights_of(accelerator, model):
    return copy.deepcopy(accelerator.get_state_dict(model))


def as_diffusers_does(accelerator):
    def save(models, weights, folder):
        if accelerator.is_main_process:
            for model in models:
                model.save_pretrained(f"{folder}/own")
                weights.pop()

    def load(models, folder):
        while models:
            models.pop().load_state_dict(AutoModelForCausalLM.from_pretrained(f"{folder}/own").state_dict())

    return JOB.model(), save, load, {}


def adapters_only(accelerator):
    def save(models, weights, folder):
        state = peft.get_peft_model_state_dict(models[0], weights.pop())
        if accelerator.is_main_process:
            save_file(state, f"{folder}/own.safetensors")

    def load(models, folder):
        peft.set_peft_model_state_dict(models.pop(), load_file(f"{folder}/own.safetensors"))

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(JOB.model(), config), save, load, {}


def trained_weights_only(accelerator):
    def save(models, weights, folder):
        weights[0] = {key: value for key, value in weights[0].items() if "mlp" in key}

    model = JOB.model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("mlp" in name)
    return model, save, lambda *_: None, {"strict": False}


def too_large_to_gather(accelerator):
    def save(models, weights, folder):
        models[0].save_pretrained(f"{folder}/own")

    state_models.psutil = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=0))  # in this fork only
    return JOB.model(), save, lambda *_: None, {}


STYLES = {
    as_diffusers_does: dict(pp_degree=2),
    adapters_only: dict(tp_degree=2),
    trained_weights_only: dict(zero_stage=3),
    too_large_to_gather: dict(zero_stage=3),
}


def save_and_go_back(uses_plugin, root):
    results = []
    for style, plugin in STYLES.items():
        accelerator = make_accelerator(plugin if uses_plugin else None)
        model, save, load, options = style(accelerator)
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        model, optimizer = prepare(accelerator, model)
        first, folder = weights_of(accelerator, model), root / style.__name__
        step(accelerator, model, optimizer)
        accelerator.save_state(folder)
        step(accelerator, model, optimizer, seed=1)
        accelerator.load_state(folder, **options)
        step(accelerator, model, optimizer, seed=2)
        files = {path.name for path in folder.iterdir() if path.name.startswith(("own", "model"))}
        results.append((first, weights_of(accelerator, model), files))
    return results


def test_hooks_save_and_load_in_their_own_way(tmp_path):
    # peft's first adapter makes slow imports, which each fork would repeat.
    peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(1, 1)), peft.LoraConfig(target_modules=["0"]))
    (stock,) = on_ranks(1, save_and_go_back, False, tmp_path / "stock")
    ours, _ = on_ranks(2, save_and_go_back, True, tmp_path / "ours")
    for (first, want, stock_files), (_, got, files) in zip(stock, ours, strict=True):
        assert files == stock_files
        assert_same_updates(first, got, want)


def test_every_model_and_optimizer_is_kept_and_stock_files_open(tmp_path):
    def run(plugin, steps):
        accelerator = make_accelerator(plugin)
        frozen, model = JOB.model().requires_grad_(False), JOB.model()
        if not steps.start:
            frozen.lm_head.weight.add_(1)
        halves = list(model.parameters())[::2], list(model.parameters())[1::2]
        optimizers = torch.optim.AdamW(halves[0], lr=1e-2, eps=1e-2), torch.optim.SGD(halves[1], 0.1, momentum=0.9)
        frozen, model, *optimizers = accelerator.prepare(frozen, model, *optimizers)
        if steps.start:
            accelerator.load_state(tmp_path / "state")
        for seed in steps:
            step(accelerator, model, *optimizers, seed=seed)
        accelerator.save_state(tmp_path / "state")
        return weights_of(accelerator, frozen), weights_of(accelerator, model)

    first, want = on_ranks(1, lambda: (run(None, range(0))[1], run(None, range(3)), run(None, range(1)))[:2])[0]
    got = on_ranks(2, lambda: (run(dict(zero_stage=3), range(1, 2)), run(dict(tp_degree=2), range(2, 3)))[1])[0]
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=0)
    assert_same_updates(first, got[1], want[1])


def test_where_nothing_is_split_the_main_process_may_save_alone_or_first(tmp_path, monkeypatch):
    def run():
        accelerator = make_accelerator(dict(zero_stage=0))
        model, optimizer = prepare(accelerator, JOB.model())
        step(accelerator, model, optimizer)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "alone")
        step(accelerator, model, optimizer, seed=1)
        want = weights_of(accelerator, model)
        with accelerator.register_save_state_pre_hook(lambda *_: accelerator.wait_for_everyone()):
            while not accelerator.is_main_process and not any(tmp_path.glob(".colo-staging/*/late")):
                time.sleep(0.01)
            accelerator.save_state(tmp_path / "late")
        accelerator.load_state(tmp_path / "alone")
        step(accelerator, model, optimizer, seed=1)
        torch.testing.assert_close(weights_of(accelerator, model), want, rtol=0, atol=0)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "best")
        accelerator.save_state(tmp_path / "last")
        accelerator.save_state(tmp_path / f"own_{accelerator.process_index}")
        while accelerator.is_main_process and not (tmp_path / "slow/random_states_1.pkl").exists():
            time.sleep(0.01)
        accelerator.save_state(tmp_path / "slow")

    monkeypatch.setattr(attendance, "SECONDS_TO_ARRIVE", 0.05)
    on_ranks(2, run)
    for name, count in {"late": 2, "best": 1, "last": 2, "own_0": 1, "own_1": 1, "slow": 2}.items():
        assert len(list(tmp_path.glob(f"{name}/random_states_*.pkl"))) == count, name
