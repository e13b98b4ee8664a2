"""The private names that saving, signals and lazy loading rely on."""

import torch
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from colo_plugin.tensor.source_file import source_file_of
from tests.ranks import on_ranks


def test_a_loader_starts_its_iterators_in_one_method():
    loader = DataLoader([1])
    loader._get_iterator = lambda: iter("ours")
    assert list(loader) == list("ours")


def test_accelerate_keeps_hooks_and_loaders_under_these_names():
    def run():
        accelerator = Accelerator(cpu=True)
        accelerator.register_save_state_pre_hook(print)
        accelerator.register_load_state_pre_hook(repr)
        assert list(accelerator._save_model_state_pre_hook.values()) == [print]
        assert list(accelerator._load_model_state_pre_hook.values()) == [repr]
        loader = accelerator.prepare(DataLoader([1]))
        assert accelerator._dataloaders == [loader] and loader.use_stateful_dataloader is False

    on_ranks(1, run)


def test_a_safetensors_slice_lies_in_the_mapping_of_its_file(tmp_path):
    save_file({"weight": torch.ones(4, 4)}, path := tmp_path / "model.safetensors")
    with safe_open(path, "pt") as file:
        mapped = file.get_slice("weight")[...]
    assert on_ranks(1, lambda: source_file_of(mapped).path) == [path.resolve()]
