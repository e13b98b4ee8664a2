import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from colo_plugin.check.miniature import build_model, shrink_config
from colo_plugin.check.parity import DEFAULT_LAYOUTS, check_config, default_layouts, shrink_layout
from colo_plugin.check.rows import text_rows, with_padding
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
        (8, {"cp_degree": 8, "offload_activations": True}, 2, {"cp_degree": 2}),
        (64, {"tp_degree": 2, "cp_degree": 8}, 8, {"cp_degree": 2}),
        (8, {"ep_degree": 8}, 2, {"ep_degree": 2}),
        (64, {"ep_degree": 8, "zero_stage": 3}, 4, {"ep_degree": 2}),
        (6, {"cp_degree": 3, "ep_degree": 2}, 4, {"cp_degree": 2}),
        (16, {"cp_degree": 8, "ep_degree": 16}, 4, {"cp_degree": 2, "ep_degree": 4}),
        (8, {"cp_degree": 8, "zero_stage": 3, "zero_shard_degree": 8}, 2, {"cp_degree": 2, "zero_shard_degree": 2}),
    ],
)
def test_a_layout_keeps_at_most_two_shards_and_two_replicas(num_ranks, section, small_ranks, changes):
    assert shrink_layout(num_ranks, section) == (small_ranks, {"tp_degree": 1} | section | changes)


def test_cuts_for_the_full_depth_are_dropped():
    assert shrink_layout(2, {"pp_degree": 2, "pp_cuts": [16]}) == (2, {"tp_degree": 1, "pp_degree": 2})


@pytest.mark.parametrize(
    ("model_type", "has_ep"), [("llama", False), ("gemma4_text", False), ("qwen3_moe", True), ("jetmoe", True)]
)
def test_ep_is_checked_where_the_model_has_experts_of_any_kind(model_type, has_ep):
    assert list(default_layouts(AutoConfig.for_model(model_type))) == ["tp", "pp", "ZeRO-3", "cp"] + ["ep"] * has_ep


def test_rows_are_padded_on_each_side_if_the_model_can_take_it():
    model = build_model(shrink_config(AutoConfig.for_model("llama"), depth=1))
    rows = text_rows(model, 3)
    masks = torch.cat([row["attention_mask"] for row in with_padding(model, rows)])
    assert masks[:, [0, -1]].tolist() == [[1, 0], [0, 1], [1, 1]]
    model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    assert with_padding(model, rows) is rows


def test_a_mixture_of_experts_is_exact_under_cp_and_ep_and_with_offloaded_activations():
    layouts = {name: DEFAULT_LAYOUTS[name] for name in ("cp", "ep")}
    layouts["offloaded"] = shrink_layout(1, {"offload_activations": True})
    verdicts = dict(check_config(AutoConfig.for_model("qwen3_moe"), layouts))
    assert {verdict.outcome for verdict in verdicts.values()} == {Outcome.EXACT}, verdicts
    assert "gathered" not in verdicts["cp"].detail
    assert verdicts["ep"].share < 0.7


def test_a_layer_that_gathers_whole_rows_under_cp_is_named():
    verdict = verdict_of(AutoConfig.for_model("lfm2", layer_types=["conv", "full_attention"] * 16), "cp")
    assert verdict.outcome == Outcome.EXACT, verdict.detail
    assert "gathered rows" in verdict.detail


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
