"""What copies of a model, repeated runs and DDP's interface rely on in Python and the libraries."""

import copy
import inspect
import pickle

import torch
from accelerate import Accelerator
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn
from transformers import Trainer

from colo_plugin.memory.device import OutOfDeviceMemory


def test_copy_and_pickle_ask_the_instance():
    module = nn.Identity()
    state = dict(vars(module), mark=1)
    vars(module)["__getstate__"] = lambda: state
    assert copy.deepcopy(module).mark == pickle.loads(pickle.dumps(module)).mark == 1
    parameter = nn.Parameter(torch.ones(1))
    vars(parameter).update(__deepcopy__=lambda memo: 2, __reduce_ex__=lambda protocol: (int, (2,)))
    assert copy.deepcopy(parameter) == pickle.loads(pickle.dumps(parameter)) == 2


def test_a_tensors_hooks_are_in_dicts_that_their_handles_edit():
    tensor = torch.ones(1, requires_grad=True)
    handles = [tensor.register_hook(abs), tensor.register_post_accumulate_grad_hook(print)]
    assert handles[0].hooks_dict_ref() is tensor._backward_hooks
    assert handles[1].hooks_dict_ref() is tensor._post_accumulate_grad_hooks


def test_a_modules_hooks_are_in_attributes_named_so():
    module = nn.Identity()
    handles = [
        module.register_forward_pre_hook(print, with_kwargs=True),
        module.register_forward_hook(print, always_call=True),
        module.register_state_dict_post_hook(lambda *_: None),
        module.register_load_state_dict_post_hook(print),
    ]
    for handle in handles:
        names = [name for name, value in vars(module).items() if isinstance(value, dict) and handle.id in value]
        assert names and all("_hooks" in name for name in names)


def test_a_trial_gets_a_new_accelerator_after_its_arguments_are_set():
    assert "self._hp_search_setup(trial)" in inspect.getsource(Trainer.train)
    assert "create_accelerator_and_postprocess()" in inspect.getsource(Trainer._hp_search_setup)


def test_accelerate_marks_a_prepared_model_and_knows_the_plugins_out_of_memory_error():
    assert "_is_accelerate_prepared" in inspect.getsource(Accelerator.prepare)
    assert should_reduce_batch_size(OutOfDeviceMemory("."))
