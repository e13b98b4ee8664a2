"""Private names of transformers that expert parallelism relies on."""

import torch

from colo_plugin.config import Settings
from colo_plugin.hf.models.structure import describe
from tests.expert_parallel.jobs import FIVE, experts_of, moe_job
from tests.ranks import on_ranks


def test_experts_are_found_and_their_grouped_forward_is_the_default():
    model = moe_job().model()
    assert describe(model, Settings()).experts == [experts_of(model, 0), experts_of(model, 1)]
    assert experts_of(model).config._experts_implementation in ("grouped_mm", "auto")


def test_the_first_experts_run_alone_once_the_count_says_so():
    def run():
        for kernel in ("eager", "grouped_mm", "batched_mm"):
            experts = experts_of(moe_job(FIVE | dict(experts_implementation=kernel)).model())
            inputs = torch.randn(4, 48), torch.tensor([[1], [0], [1], [1]]), torch.rand(4, 1)
            want = experts(*inputs)
            experts.num_experts = 2
            for weight in experts.parameters():
                weight.data = weight.data[:2]
            torch.testing.assert_close(experts(*inputs), want)

    on_ranks(1, run)


def test_a_layer_keeps_its_checkpoint_function_on_itself_and_calls_it():
    def run():
        model, calls = moe_job().model().train(), []
        model.gradient_checkpointing_enable()
        attributes = vars(model.model.layers[0])
        checkpoint = attributes["_gradient_checkpointing_func"]
        attributes["_gradient_checkpointing_func"] = lambda *args: calls.append(1) or checkpoint(*args)
        model(torch.ones(1, 3, dtype=torch.long), use_cache=False)
        assert calls == [1]

    on_ranks(1, run)
