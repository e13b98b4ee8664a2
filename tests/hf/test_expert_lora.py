"""LoRA on parameters: stacked experts, and any other `target_parameters`."""

import peft
import torch

from colo_plugin import gather_model
from colo_plugin.tensor_parallel.region import ExpertsRegion, Mode
from tests.adapters import import_peft_fully
from tests.oracle import Oracle, each_layout
from tests.training import DECODER, Job, pad, token_rows, train

SHALLOW = DECODER | dict(num_hidden_layers=2, num_experts_per_tok=2)
QWEN = SHALLOW | dict(num_experts=4, moe_intermediate_size=48)
FOUR = SHALLOW | dict(num_local_experts=4)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
BATCH = pad(token_rows(2, seed=1))


def setup_module():
    import_peft_fully()


def lora(**targets):
    def edit(model):
        config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **targets)
        return peft.get_peft_model(model, config)

    return edit


@torch.no_grad()
def with_and_without_adapters(trainer):
    model = trainer.model.eval()
    if hasattr(trainer, "colo"):
        regions = trainer.colo.models[model].regions
        assert all(region.mode != Mode.GATHERED for region in regions if isinstance(region, ExpertsRegion))
    with model.disable_adapter():
        base = model(**BATCH).loss
    return base, model(**BATCH).loss


ALL_LINEAR = Oracle(Job("qwen3_moe", QWEN, edit=lora(target_modules="all-linear"), after=with_and_without_adapters))


@each_layout()
def test_all_linear_on_a_mixture_of_experts_trains_like_one_process(num_ranks, plugin):
    ALL_LINEAR.check(num_ranks, **plugin)


def test_transposed_experts_their_biases_and_plain_weights_train_with_recomputation():
    others = ["experts.gate_up_proj_bias", "experts.down_proj_bias", "router.weight", "o_proj.weight", "lm_head.weight"]
    edit = lora(target_modules=[], target_parameters=EXPERTS + others)
    job = Job("gpt_oss", FOUR, edit=edit, args=dict(gradient_checkpointing=True), after=with_and_without_adapters)
    Oracle(job).check(2, tp_degree=2, sequence_parallel=True)


def test_a_run_resumes_in_another_layout_and_merges(tmp_path):
    @torch.no_grad()
    def merge(trainer):
        model = gather_model(trainer.model) if hasattr(trainer, "colo") else trainer.model
        trainer.save_model = lambda folder: None
        return model.merge_and_unload().state_dict()

    edit = lora(target_modules=[], target_parameters=EXPERTS)
    train(
        Job("mixtral", FOUR, edit=edit, args=dict(save_strategy="steps", save_steps=2)), 2, {"tp_degree": 2}, tmp_path
    )
    job = Job("mixtral", FOUR, edit=edit, after=merge)
    (want,), _ = train(job)
    ranks, _ = train(job, 2, dict(zero_stage=3), resume=str(tmp_path / "checkpoint-2"))
    for rank in ranks:
        torch.testing.assert_close(rank["after"], want["after"], rtol=1e-3, atol=1e-5)
