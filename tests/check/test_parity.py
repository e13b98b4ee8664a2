import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from colo_plugin.check.miniature import build_model
from colo_plugin.check.parity import DEFAULT_LAYOUTS, check_config, shrink_layout
from colo_plugin.check.verdict import Outcome


def verdict_of(config, layout):
    ((_, verdict),) = check_config(config, {layout: DEFAULT_LAYOUTS[layout]})
    return verdict


def published_qwen3_5():
    return AutoConfig.for_model("qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"])


@pytest.mark.parametrize(
    ("num_ranks", "section", "small_ranks", "changes"),
    [
        (1, {"placement": "cpu"}, 1, {}),
        (8, {"zero_stage": 3}, 2, {}),
        (64, {"tp_degree": 4, "pp_degree": 2}, 16, {}),
        (64, {"zero_stage": 3, "zero_shard_degree": 8}, 4, {"zero_shard_degree": 2}),
        (64, {"tp_degree": 2, "zero_stage": 1, "zero_shard_degree": 4}, 8, {"zero_shard_degree": 2}),
        (8, {"zero_stage": 3, "zero_shard_degree": 8}, 2, {"zero_shard_degree": 2}),
        (8, {"zero_stage": 3, "zero_shard_degree": 1}, 2, {}),
    ],
)
def test_a_layout_keeps_at_most_two_shards_and_two_replicas(num_ranks, section, small_ranks, changes):
    assert shrink_layout(num_ranks, section) == (small_ranks, {"tp_degree": 1} | section | changes)


def test_cuts_for_the_full_depth_are_dropped():
    assert shrink_layout(2, {"pp_degree": 2, "pp_cuts": [16]}) == (2, {"tp_degree": 1, "pp_degree": 2})


@pytest.mark.parametrize(("model_type", "layout"), [("llava", "ZeRO-3"), ("qwen2_5_vl", "tp"), ("gemma3", "pp")])
def test_a_vision_language_model_is_checked_with_images(model_type, layout):
    verdict = verdict_of(AutoConfig.for_model(model_type), layout)
    assert verdict.outcome == Outcome.EXACT, verdict.detail
    assert "had images" in verdict.detail


def test_a_fault_in_the_vision_tower_is_caught(monkeypatch):
    forward = Qwen3_5VisionModel.forward

    def halves_gradient(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        if output.pooler_output.requires_grad and torch.distributed.is_initialized():
            output.pooler_output.register_hook(lambda grad: grad / 2)
        return output

    monkeypatch.setattr(Qwen3_5VisionModel, "forward", halves_gradient)
    verdict = verdict_of(published_qwen3_5(), "ZeRO-3")
    assert verdict.outcome == Outcome.WRONG
    assert "visual" in verdict.detail


def test_the_text_model_is_checked_where_its_vision_tower_does_not_shrink(monkeypatch):
    monkeypatch.setattr(Qwen3_5VisionModel, "__init__", None)
    verdict = verdict_of(published_qwen3_5(), "ZeRO-3")
    assert verdict.outcome == Outcome.EXACT, verdict.detail
    assert "no vision tower" in verdict.detail


def test_a_model_is_built_as_the_recipes_load_it_unless_vision_is_asked_for():
    with torch.device("meta"):
        assert type(build_model(published_qwen3_5())).__name__ == "Qwen3_5ForCausalLM"
