"""Under autocast, float32 weights travel and are kept in the compute dtype, and no copy is ever stale."""

import pytest
import torch
from accelerate import Accelerator

from colo_plugin import ColoPlugin
from colo_plugin.comm.group import CommunicationError
from colo_plugin.zero.param_shard import ParamShard
from tests.ranks import on_ranks
from tests.training import DECODER, Job, pad, token_rows

JOB = Job(config=DECODER | dict(num_hidden_layers=2))
BATCH = pad(token_rows(2))


def prepare(model, plugin):
    plugins = {} if plugin is None else {"plugins": [ColoPlugin(**plugin)]}
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", **plugins)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))

    def step():
        accelerator.backward(model(**BATCH).loss)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def test_zero_3_gathers_in_the_compute_dtype(monkeypatch):
    def run():
        _, step = prepare(JOB.model(), dict(zero_stage=3))
        step()
        dtypes, start_gather = [], ParamShard.start_gather

        def noting(self, dtype):
            dtypes.append(dtype)
            start_gather(self, dtype)

        monkeypatch.setattr(ParamShard, "start_gather", noting)
        step()
        return set(dtypes)

    assert on_ranks(2, run) == [{torch.bfloat16}] * 2


@pytest.mark.parametrize("plugin", [dict(zero_stage=3), dict(zero_stage=1, placement="cpu")], ids=["3", "1-cpu"])
def test_a_model_that_reads_a_weight_itself_gets_its_exact_values(plugin):
    def run():
        model, seen = JOB.model(), []
        mlp = model.model.layers[1].mlp
        start = mlp.up_proj.weight.detach().clone()
        mlp.register_forward_hook(lambda module, args, output: seen.append(module.up_proj.weight.detach() + 0))
        model, _ = prepare(model, plugin)
        for _ in range(3):
            seen.clear()
            model(**BATCH)
            assert torch.equal(seen[0], start)

    on_ranks(2, run)


@pytest.mark.parametrize("placement", ["cuda", "auto"])
def test_tp_peers_never_ask_for_different_gathers(placement):
    """One rank may look at its own share. A read of exact values takes a gather, so its tp peer must read too."""

    def run():
        model = Job(config=JOB.config | dict(tie_word_embeddings=True)).model()
        unsplit = model.model.layers[0].post_attention_layernorm = torch.nn.Linear(48, 48, bias=False)
        model, step = prepare(model, dict(zero_stage=3, tp_degree=2, placement=placement))
        step()
        model(**BATCH)
        if torch.distributed.get_rank() == 0:
            model.lm_head.weight.detach().to_local()
        step()
        with unsplit.register_forward_hook(lambda module, args, output: output + module.weight.sum()):
            step()
        step()
        if torch.distributed.get_rank() % 2:
            unsplit.register_forward_hook(lambda module, args, output: output + module.weight.sum())
        with pytest.raises(CommunicationError, match="needs every rank"):
            step()

    on_ranks(4, run)


def test_an_edit_through_a_held_share_reaches_a_tied_embedding_that_stays_gathered():
    def run():
        model, _ = prepare(Job(config=JOB.config | dict(tie_word_embeddings=True)).model(), dict(zero_stage=3))
        held = model.lm_head.weight.detach().to_local()
        model(**BATCH)
        held.zero_()
        return model(**BATCH).logits.count_nonzero().item()

    assert on_ranks(2, run) == [0, 0]


def losses_around_edits(plugin):
    model, step = prepare(JOB.model(), plugin)
    weight = model.model.layers[0].mlp.down_proj.weight
    losses = []

    def look():
        with torch.inference_mode():
            losses.append(model(**BATCH).loss)

    for _ in range(2):
        look()
        step()
    look()
    with torch.no_grad():
        weight.mul_(-4)
    look()
    weight.data.mul_(-2)
    look()
    held = weight.data
    look()
    held.zero_()
    look()
    return torch.stack(losses)


@pytest.mark.parametrize(
    ("num_ranks", "plugin"), [(1, {}), (1, dict(placement="cpu")), (2, dict(tp_degree=2))], ids=["one", "cpu", "tp"]
)
def test_steps_and_edits_reach_the_next_forward_pass(num_ranks, plugin):
    (want,) = on_ranks(1, losses_around_edits, None)
    assert want.diff().abs().sort().values[1] > 0.02, "each change must show beside bf16's rounding"
    for got in on_ranks(num_ranks, losses_around_edits, plugin):
        torch.testing.assert_close(got, want, rtol=0, atol=0.008)


@pytest.mark.parametrize("plugin", [{}, dict(placement="cpu")], ids=["one", "cpu"])
def test_an_edit_through_a_views_data_reaches_the_next_forward_pass(plugin):
    def run():
        model, step = prepare(JOB.model(), plugin)
        step()
        with torch.no_grad():
            model(**BATCH)
            model.lm_head.weight[:5].data.zero_()
            return model(**BATCH).logits[..., :5].count_nonzero().item()

    assert on_ranks(1, run) == [0]
