"""What the plugin relies on in TRL's online trainers."""

import inspect
import sys

import accelerate.utils
import pytest
from transformers import trainer
from trl import DistillationTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SyncRefModelCallback
from trl.generation.vllm_generation import VLLMGeneration

from colo_plugin.hf.bootstrap.entry import _ONLINE_TRAINERS
from colo_plugin.hf.trainer.online import _VLLM_MODULE

TRAINERS = (GRPOTrainer, RLOOTrainer, DistillationTrainer)


def test_the_trainers_are_in_the_modules_by_which_they_are_known():
    assert tuple(kind.__module__ for kind in TRAINERS) == _ONLINE_TRAINERS
    assert VLLMGeneration.__module__ == _VLLM_MODULE


@pytest.mark.parametrize("name", [*_ONLINE_TRAINERS, _VLLM_MODULE])
def test_collectives_over_all_ranks_are_globals_that_can_be_replaced(name):
    module = sys.modules[name]
    assert module.gather_object is accelerate.utils.gather_object
    assert getattr(module, "gather", accelerate.utils.gather) is accelerate.utils.gather
    assert not {"reduce", "pad_across_processes"} & vars(module).keys()


@pytest.mark.parametrize("kind", TRAINERS)
def test_each_trainer_seeds_by_the_accelerators_index_and_keeps_its_vllm_in_one_attribute(kind):
    source = inspect.getsource(kind.__init__)
    assert "set_seed(args.seed + self.accelerator.process_index" in source
    assert "self.vllm_generation = VLLMGeneration(" in source


@pytest.mark.parametrize("kind", TRAINERS)
def test_each_trainer_samples_as_it_prepares_its_inputs(kind):
    assert "self._generate_and_score_completions(" in inspect.getsource(kind._prepare_inputs)


@pytest.mark.parametrize("kind", [GRPOConfig, RLOOConfig])
def test_the_generation_batch_is_derived_after_the_stock_arguments_are_set_up(kind):
    source = inspect.getsource(kind.__post_init__)
    assert source.index("super().__post_init__()") < source.index("self.generation_batch_size =")
    assert issubclass(kind, trainer.TrainingArguments)


def test_the_weight_sync_asks_its_backend_for_whole_weights():
    assert "self._dist.gather_params(" in inspect.getsource(VLLMGeneration._iter_model_params)
    assert "self._dist.gather_params(" in inspect.getsource(VLLMGeneration.sync_weights)
    assert "self._iter_named_params()" in inspect.getsource(VLLMGeneration.sync_weights)
    assert "rank=accelerator.process_index" in inspect.getsource(VLLMGeneration._init_weight_transfer_engine)


def test_the_reference_is_synced_through_one_method():
    assert "self.sync_target_model(model, self.ref_model, " in inspect.getsource(SyncRefModelCallback.on_step_end)
