"""The private names that the plugin relies on. A failure here says which one a new release changed."""

import inspect
import re

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState
from transformers import (
    AutoModelForCausalLM,
    MixtralConfig,
    Trainer,
    TrainingArguments,
    core_model_loading,
    modeling_utils,
)
from transformers.integrations import PeftAdapterMixin
from transformers.utils import output_capturing
from trl import DPOTrainer

from colo_plugin.config import Settings
from colo_plugin.hf.accelerator.accelerator import ColoAccelerator
from colo_plugin.hf.accelerator.stepping import ColoOptimizer, ColoScheduler
from colo_plugin.hf.models.saving import is_peft
from colo_plugin.hf.models.structure import describe
from colo_plugin.hf.trainer.checkpointing import Checkpointing
from colo_plugin.hf.trainer.runs import Runs
from colo_plugin.hf.trainer.trainer import ColoTrainer
from tests.ranks import on_ranks

OVERRIDES = sorted(
    name
    for kind in (ColoTrainer, Runs, Checkpointing)
    for name, value in vars(kind).items()
    if inspect.isfunction(value) and not name.startswith("_colo")
)


@pytest.mark.parametrize("name", OVERRIDES)
def test_trainer_still_has_and_calls_each_method_that_the_plugin_extends(name):
    assert callable(getattr(Trainer, name))
    assert name in ("train", "hyperparameter_search") or re.search(rf"self\.{name}[(,]", inspect.getsource(Trainer))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (TrainingArguments, "_setup_devices"),
        (TrainingArguments, "_n_gpu"),
        (AutoModelForCausalLM, "_model_mapping"),
        (AcceleratorState, "_reset_state"),
        (GradientState, "_set_sync_gradients"),
        (launch, "default_config_file"),
        (core_model_loading, "_materialize_copy"),
        (core_model_loading, "revert_weight_conversion"),
        (modeling_utils, "remove_tied_weights_from_state_dict"),
        (output_capturing, "_active_collector"),
        (torch, "_assert_async"),
        (torch, "_foreach_norm"),
        (torch, "_foreach_mul_"),
        (torch, "_amp_foreach_non_finite_check_and_unscale_"),
        (torch.Tensor, "_base"),
        (torch.Tensor, "_version"),
        (torch.backends.mkldnn.matmul, "fp32_precision"),
        (torch.distributed.distributed_c10d, "_get_default_store"),
        (torch.Tensor, "_make_subclass"),
        (torch._C, "_disabled_torch_function_impl"),
        (torch.ops.aten, "_to_copy"),
        (torch.ops.aten, "_unsafe_view"),
        (torch.ops.aten.add_.Tensor, "_schema"),
        (torch.nn.Identity(), "_buffers"),
        (torch.nn.Module, "_apply"),
        (torch.distributed.ProcessGroup, "bound_device_id"),
        (torch.backends.cuda.matmul, "fp32_precision"),
        (Accelerator, "init_handler"),
        (Accelerator, "flag_tensor"),
        (modeling_utils.PreTrainedModel, "_keys_to_ignore_on_save"),
        (PeftAdapterMixin, "_hf_peft_config_loaded"),
        (DPOTrainer, "ref_model"),
        (DPOTrainer, "compute_ref_log_probs"),
        (torch.Tensor, "_make_wrapper_subclass"),
        (torch._C, "DisableTorchFunctionSubclass"),
        (torch._C, "_accelerator_setAllocatorSettings"),
    ],
)
def test_a_private_name_still_exists(owner, name):
    assert hasattr(owner, name) or f"self.{name} =" in inspect.getsource(owner)


@pytest.mark.parametrize(
    ("owner", "text"),
    [
        (Accelerator, "._is_accelerate_prepared = True"),
        (Accelerator, "._original_forward = "),
        (modeling_utils, ".hf_quantizer = "),
        (modeling_utils, "hf_device_map"),
        (torch.nn.parameter, "._is_param = True"),
    ],
)
def test_a_library_still_marks_objects_as_the_plugin_expects(owner, text):
    assert text in inspect.getsource(owner)


@pytest.mark.parametrize("kind", [ColoAccelerator, ColoOptimizer, ColoScheduler])
def test_accelerate_still_has_each_method_that_the_plugin_extends(kind):
    names = {name for name, value in vars(kind).items() if inspect.isfunction(value) or isinstance(value, property)}
    missing = {name for name in names if not name.startswith("_colo") and not hasattr(kind.__base__, name)}
    assert missing <= {"pipeline_step", "wait_for_save"}


def test_peft_is_recognised_by_name():
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 2)), peft.LoraConfig(target_modules=["0"]))
    assert is_peft(model)
    assert len(describe(model, Settings()).adapted) == 1


def test_accelerator_keeps_its_prepared_objects_in_lists():
    source = inspect.getsource(Accelerator)
    assert all(f"self.{name} = []" in source for name in ("_models", "_optimizers", "_schedulers"))


def test_a_module_calls_an_instances_call_impl_and_reads_parameters_by_item():
    class Reads(dict):
        def __getitem__(self, name):
            return name

    module = torch.nn.Linear(1, 1)
    vars(module).update(_call_impl=lambda x: "ours", _parameters=Reads(module._parameters))
    assert (module(0), module.weight) == ("ours", "weight")


def test_autograd_tells_whether_it_is_running_and_which_nodes_it_will_run():
    def run():
        x = torch.ones(1, requires_grad=True)
        anchor = torch.ones(1, requires_grad=True).view(1)
        seen = []

        def note(grad):
            seen.append((torch._C._current_graph_task_id() != -1, torch._C._will_engine_execute_node(anchor.grad_fn)))

        y = x * anchor
        y.register_hook(note)
        torch.autograd.grad(y, x, retain_graph=True)
        y.backward()
        return seen, torch._C._current_graph_task_id()

    # Beside an accelerator, backward starts threads, and no process that is forked later can run it.
    assert on_ranks(1, run) == [([(True, False), (True, True)], -1)]


def test_the_loss_scalers_state_has_its_counter():
    assert "_growth_tracker" in torch.amp.GradScaler("cpu").state_dict()


def test_a_tensor_with_no_storage_can_refuse_its_address():
    tensor = torch.zeros(1)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.data_ptr()


def test_autograd_tells_whether_saved_tensor_hooks_are_set():
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert torch._C._autograd._top_saved_tensors_default_hooks(True)[1] is repr


@pytest.mark.parametrize("name", ["_attn_implementation", "_experts_implementation"])
def test_a_configs_kernels_can_be_swapped_on_it_alone(name):
    config = MixtralConfig()
    vars(config)[f"{name}_internal"] = "ours"
    assert getattr(config, name) == "ours"
