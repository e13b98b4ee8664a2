"""The private names that the plugin relies on. A failure here says which one a new release changed."""

import inspect

import pytest
import torch
from accelerate import Accelerator
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, core_model_loading, modeling_utils
from transformers.utils import output_capturing

from colo_plugin.hf.checkpointing import Checkpointing
from colo_plugin.hf.trainer import ColoTrainer

OVERRIDES = sorted(
    name
    for kind in (ColoTrainer, Checkpointing)
    for name, value in vars(kind).items()
    if inspect.isfunction(value) and not name.startswith("_colo")
)


@pytest.mark.parametrize("name", OVERRIDES)
def test_trainer_still_has_and_calls_each_method_that_the_plugin_extends(name):
    assert callable(getattr(Trainer, name))
    assert name == "train" or f"self.{name}(" in inspect.getsource(Trainer)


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
        (torch.Tensor, "_make_wrapper_subclass"),
        (torch._C, "DisableTorchFunctionSubclass"),
    ],
)
def test_a_private_name_still_exists(owner, name):
    assert hasattr(owner, name) or f"self.{name} =" in inspect.getsource(owner)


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
    x, anchor, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True).view(1), []
    y = x * anchor
    y.register_hook(
        lambda _: seen.append(
            (torch._C._current_graph_task_id() != -1, torch._C._will_engine_execute_node(anchor.grad_fn))
        )
    )
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [(True, False), (True, True)]
    assert torch._C._current_graph_task_id() == -1


def test_the_loss_scalers_state_has_its_counter():
    assert "_growth_tracker" in torch.amp.GradScaler("cpu").state_dict()
