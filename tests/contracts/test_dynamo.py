"""The private names with which the plugin takes over a script's `torch.compile`, and compiles layers itself."""

import inspect

import pytest
import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import exc
from torch._inductor import config as inductor_config
from transformers.utils import output_capturing

from colo_plugin.compiled import requests
from colo_plugin.compiled.disguise import check_graph
from colo_plugin.compiled.hooks import InnerHooks, has_global_hooks
from tests.ranks import on_ranks


def test_a_compiled_function_gives_up_its_backend_and_options():
    request = requests.request_from(backend="eager", dynamic=True, fullgraph=True)
    assert (request.compiler.compiler_name, request.compiler.dynamic, request.is_strict) == ("eager", True, True)
    assert request == requests.request_from(backend="eager", dynamic=True, fullgraph=True)
    assert requests.request_from(disable=True) is None


def test_inductors_wrapper_keeps_its_options_in_config():
    source = inspect.getsource(torch._TorchCompileInductorWrapper)
    assert 'compiler_name = "inductor"' in source and "self.config" in source
    assert hasattr(inductor_config, "reorder_for_peak_memory")


def test_a_compiled_module_gives_up_the_module_and_its_request():
    wrapped, in_place = torch.nn.Identity(), torch.nn.Identity()
    in_place.compile(backend="eager")
    model = requests.plain(torch.nn.Sequential(torch.compile(wrapped, backend="eager"), in_place))
    assert list(model) == [wrapped, in_place] and in_place._compiled_call_impl is None
    assert requests.request_for(wrapped) == requests.request_for(in_place) == requests.request_from(backend="eager")


def test_dynamo_can_be_paused_and_configured_for_one_call():
    assert callable(eval_frame.set_eval_frame) and callable(eval_frame._set_lru_cache)
    assert callable(torch._dynamo.decorators.skip)
    assert issubclass(exc.BackendCompilerFailed, exc.TorchDynamoException) and exc.FailOnRecompileLimitHit
    config = torch._dynamo.config
    before = config.recompile_limit
    restore = config._make_closure_patcher(recompile_limit=99, skip_fwd_side_effects_in_bwd_under_checkpoint=True)()
    assert config.recompile_limit == 99
    restore()
    assert config.recompile_limit == before


def test_a_compiled_method_of_torchs_own_gives_up_the_method():
    module = torch.nn.Identity()
    module.forward = torch.compile(module.forward, backend="eager")
    assert requests.take_over([module]) and "forward" not in vars(module)


def test_a_graph_shows_that_it_uses_data():
    def run():
        with pytest.raises(exc.BackendCompilerFailed, match=r"uses \.data"):
            torch.compile(lambda x: x.data + 1, backend=check_graph, fullgraph=True)(torch.ones(2))

    on_ranks(1, run)


def test_global_hooks_are_noticed():
    assert not has_global_hooks()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert has_global_hooks()


def test_transformers_hooks_name_the_output_that_they_collect():
    module = torch.nn.Identity()
    output_capturing.install_output_capuring_hook(module, "router_logits", 0)
    hooks = InnerHooks([module])
    hooks.update(wanted=["router_logits"])
    assert not hooks.is_watched and hooks.collectors == {module: True}
