"""Private names of torch and transformers that the fused kernels and the count of labels rely on."""

import pytest
import torch
from torch.utils._python_dispatch import is_in_any_mode_without_ignore_compile_internals
from torch.utils.flop_counter import FlopCounterMode
from transformers.loss import loss_utils

from colo_plugin.ops import compiled
from tests.ranks import on_ranks
from tests.training import Job


def test_inductor_has_the_options_that_kernels_are_compiled_with():
    assert set(compiled._OPTIONS) <= set(torch._inductor.list_options())


def test_inductors_backend_takes_a_mode_options_and_dynamic():
    backend = torch._TorchCompileInductorWrapper(None, {"compile_threads": 1}, None)
    assert callable(backend) and backend.config == {"compile_threads": 1}


def test_a_dim_can_be_marked_as_varying():
    torch._dynamo.maybe_mark_dynamic(torch.ones(2, 3), 0)


def test_a_missing_attribute_of_a_module_is_looked_for_among_its_children():
    module = torch.nn.Identity()
    vars(module)["_modules"] = None
    with pytest.raises(TypeError):
        hasattr(module, "missing")


def test_a_dispatch_mode_is_noticed():
    assert not is_in_any_mode_without_ignore_compile_internals()
    with FlopCounterMode(display=False):
        assert is_in_any_mode_without_ignore_compile_internals()


def test_a_model_takes_its_loss_from_an_attribute_or_else_by_its_loss_type():
    def run():
        model = Job().model()
        assert model.loss_function is loss_utils.LOSS_MAPPING[model.loss_type] is loss_utils.ForCausalLMLoss
        model.loss_type = None
        assert model.loss_function is loss_utils.ForCausalLMLoss
        vars(model)["_loss_function"] = print
        assert model.loss_function is print

    on_ranks(1, run)
