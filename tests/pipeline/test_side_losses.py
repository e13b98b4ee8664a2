"""Values that leave a layer by another route than its output: refused in a loss, and harmless in a log."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers import LlamaConfig, PreTrainedModel

from colo_plugin import ColoPlugin, gathered
from colo_plugin.pipeline.audit import HOOKED, MODEL_HOOKED
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, VOCABULARY, pad, token_rows

BATCHES = [pad(token_rows(2, seed)) for seed in range(2)]
COLLECTED = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.leaves = None
        self.extra = 0.0

    def forward(self, x):
        change = self.mix(x).tanh()
        extra = change.square().mean()
        if self.leaves == "attribute":
            self.extra = extra
        elif self.leaves == "list":
            COLLECTED.append(extra)
        return x + change, extra


class Model(PreTrainedModel):
    config_class, _supports_sdpa = LlamaConfig, True

    def __init__(self):
        super().__init__(LlamaConfig(**DECODER))
        self.embed_tokens = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(Block() for _ in range(6))
        self.lm_head = nn.Linear(8, VOCABULARY)

    def forward(self, input_ids, attention_mask=None, labels=None):
        x, extras = self.embed_tokens(input_ids), []
        for layer in self.layers:
            x, extra = layer(x)
            extras.append(extra)
        logits = self.lm_head(x)
        return {"logits": logits, "loss": logits.square().mean(), "extras": extras}


def in_attribute(model, index):
    model.layers[index].leaves = "attribute"
    return lambda output: model.layers[index].extra


def in_list(model, index):
    model.layers[index].leaves = "list"
    return lambda output: sum(COLLECTED)


def by_hook(model, index):
    model.layers[index].mix.register_forward_hook(lambda _, args, output: COLLECTED.append(output.square().mean()))
    return lambda output: sum(COLLECTED)


def in_output(model, index):
    return lambda output: output["extras"][index]


class Run:
    def __init__(self, plugin, is_plain=False):
        torch.manual_seed(0)
        self.accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**plugin)])
        model = Model()
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        self.is_plain = is_plain
        self.extra = lambda output: 0.0
        self.num_losses = 0

    def loss_of(self, batch):
        COLLECTED.clear()
        output = self.model(**batch)
        self.num_losses += 1
        return output["loss"] + self.extra(output)

    def step(self):
        if self.is_plain:
            self.accelerator.backward(self.loss_of(BATCHES[0]))
        else:
            self.accelerator.pipeline_step(self.loss_of, BATCHES)
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


@pytest.mark.parametrize(
    ("num_ranks", "plugin", "index"),
    [(3, dict(pp_cuts=[2, 4]), 0), (2, dict(pp_cuts=[2, 4, 5], schedule="interleaved"), 2)],
    ids=["three stages", "interleaved"],
)
def test_a_side_loss_of_any_one_early_layer_stops_every_rank_in_the_first_step(num_ranks, plugin, index):
    def check():
        for is_plain in (False, True):
            for route in (in_attribute, in_list, by_hook, in_output):
                run = Run(plugin | dict(pp_degree=num_ranks), is_plain)
                run.extra = route(run.model, index)
                with pytest.raises(ValueError, match=r"pipeline stages.*tp_degree"):
                    run.step()

    on_ranks(num_ranks, check)


@pytest.mark.parametrize("layout", [dict(pp_cuts=[3]), dict(pp_cuts=[2, 4, 5], schedule="interleaved")], ids=str)
def test_a_plain_loop_trains_with_side_outputs_that_its_loss_leaves_out_or_takes_from_the_last_stage(layout):
    def check(plugin):
        run = Run(plugin, is_plain=True)
        norms = [run.step() for _ in range(2)]
        run.extra = in_output(run.model, 5)
        norms += [run.step() for _ in range(2)]
        with gathered(run.model):
            return norms, {name: weight.detach().clone() for name, weight in run.model.named_parameters()}

    torch.testing.assert_close(on_ranks(2, check, layout | dict(pp_degree=2)), on_ranks(1, check, {}) * 2)


def test_a_side_loss_that_begins_later_is_refused_then():
    def check():
        for route, indices, is_logged_first in [(by_hook, [0], False), (in_list, [1], True), (in_list, [0, 4], False)]:
            run = Run(dict(pp_degree=2, pp_cuts=[3]))
            if is_logged_first:
                route(run.model, indices[0])
            run.step()
            run.step()
            for index in indices:
                run.extra = route(run.model, index)
            with pytest.raises(ValueError, match=r"pipeline stages.*tp_degree"):
                run.step()

    on_ranks(2, check)


@pytest.mark.parametrize("layout", [dict(pp_cuts=[3]), dict(pp_cuts=[2, 4, 5], schedule="interleaved")], ids=str)
def test_a_hook_on_the_model_runs_on_the_last_stage_and_the_others_say_so_once(layout):
    def check(is_plain):
        logging.getLogger("colo_plugin").addHandler(log := BufferingHandler(100))
        run, losses = Run(layout | dict(pp_degree=2), is_plain), []
        run.step()
        before = [record.getMessage() for record in log.buffer].count(MODEL_HOOKED)
        run.model.register_forward_hook(lambda _, args, output: losses.append(output["loss"].item()))
        run.step()
        run.step()
        return before, [record.getMessage() for record in log.buffer].count(MODEL_HOOKED), len(losses)

    assert on_ranks(2, check, False) == [(0, 1, 0), (0, 0, 2 * len(BATCHES))]
    assert on_ranks(2, check, True) == [(0, 1, 0), (0, 0, 2)]


def test_logged_values_and_the_last_stages_own_side_losses_train_as_in_one_process():
    def check(plugin):
        logging.getLogger("colo_plugin").addHandler(log := BufferingHandler(100))
        run = Run(plugin)
        norms = [run.step() for _ in range(3)]
        num_losses = run.num_losses
        in_attribute(run.model, 0)
        if run.accelerator.is_main_process:
            run.model.layers[1].mix.register_forward_hook(lambda _, args, output: None)
        own = in_attribute(run.model, 4)
        norms += [run.step() for _ in range(2)]
        is_watched = plugin["pp_degree"] > 1 and run.accelerator.is_main_process
        assert [record.getMessage() for record in log.buffer].count(HOOKED) == is_watched
        run.extra = lambda output: own(output) + torch.as_tensor(run.model.layers[0].extra).detach()
        return norms + [run.step() for _ in range(2)], num_losses

    ((want, _),), ranks = on_ranks(1, check, dict(pp_degree=1)), on_ranks(4, check, dict(pp_degree=2, pp_cuts=[3]))
    torch.testing.assert_close([norms for norms, _ in ranks], [want] * 4)
    assert [num_losses for _, num_losses in ranks] == [1, 1, 6, 6], "an early stage goes on to the loss only once"


def test_a_loss_function_that_misses_a_value_is_told_why():
    def check():
        run = Run(dict(pp_degree=2))
        run.extra = lambda output: torch.stack(COLLECTED).sum()
        in_list(run.model, 0)
        run.step()

    with pytest.raises(RanksFailed, match="only the last pipeline stage's layers"):
        on_ranks(2, check)


def test_hooks_on_every_layer_may_log_the_last_ones_value_and_a_loss_is_told_to_hook_fewer():
    def check():
        logging.getLogger("colo_plugin").addHandler(log := BufferingHandler(100))
        run, seen = Run(dict(pp_degree=2)), {}
        for index, layer in enumerate(run.model.layers):
            layer.mix.register_forward_hook(lambda _, args, output, index=index: seen.update({index: output}))
        run.extra = lambda output: seen[5].mean().item()
        want = Run(dict(pp_degree=2))
        torch.testing.assert_close([run.step(), run.step()], [want.step(), want.step()])
        run.extra = lambda output: seen[5].mean()
        with pytest.raises(ValueError, match=r"KeyError.*only the layers that the loss uses"):
            run.step()
        return sum("KeyError" in record.getMessage() for record in log.buffer)

    assert on_ranks(2, check) == [1, 0]
