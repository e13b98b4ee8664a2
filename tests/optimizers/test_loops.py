"""Many optimizers in many layouts, beside plain torch. The gradients are given, so that no rounding is amplified."""

import copy
import io

import pytest
import schedulefree
import torch
import torch.distributed as dist
from accelerate import Accelerator

from colo_plugin import ColoPlugin, gather_model, gathered
from colo_plugin.engine import whole_step
from colo_plugin.engine.muon import MuonWithAdamW
from tests.expert_parallel.jobs import FIVE, moe_job
from tests.optimizers import kinds
from tests.ranks import on_ranks
from tests.training import DECODER, Job

TIED = Job(config=DECODER | dict(num_hidden_layers=2, num_key_value_heads=1, tie_word_embeddings=True))
EXPERTS = moe_job(FIVE | dict(num_key_value_heads=1, tie_word_embeddings=True))
OPTIMIZERS = {
    "muon": lambda model: MuonWithAdamW(model, 0.01, 0.1),
    "combined": kinds.muon_beside_adamw,
    "8-bit": lambda model: kinds.adam_8bit(model.parameters()),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "preconditioned": lambda model: kinds.Preconditioned(model.parameters()),
    "flagged": lambda model: kinds.FlaggedInState(model.parameters()),
}
ZERO3 = dict(zero_stage=3)
TP = dict(tp_degree=2)


class Loop:
    """With no `layout`, plain torch."""

    def __init__(self, make, layout, job=TIED, dtype=torch.float32):
        self.model = job.model().to(dtype)
        self.model.model.layers[0].self_attn.o_proj.requires_grad_(False)
        self.shapes = {name: each.shape for name, each in self.model.named_parameters() if each.requires_grad}
        self.raw = self.optimizer = make(self.model)
        if layout is not None:
            self.prepare(layout)

    def prepare(self, layout):
        self.accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**{"tp_degree": 1} | layout)])
        _, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)

    def steps(self, *numbers):
        for number in numbers:
            generator = torch.Generator().manual_seed(number)
            for name, shape in self.shapes.items():
                if number != 1 or "1.self_attn.q_proj" not in name:  # one has no gradient in one step
                    self.model.get_parameter(name).grad = torch.randn(shape, generator=generator)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        with gathered(self.model):
            return {name: each.detach().float().clone() for name, each in self.model.named_parameters()}


def assert_same(loop, want, about):
    torch.testing.assert_close(loop.weights(), want, msg=lambda text: f"{about}: {text}")


def resume_through(names, layouts, folder, job):
    """One step in each layout, from the checkpoint of the one before."""
    whole_step.ROUND_SIZE = 5000
    for name in names:
        make = OPTIMIZERS[name]
        plain = Loop(make, None, job)
        for number, layout in enumerate(layouts):
            loop = Loop(make, layout, job)
            if number:
                loop.accelerator.load_state(folder / f"{name}-{number - 1}")
            assert_same(loop.steps(number), plain.steps(number).weights(), f"{name} in {layout}")
            loop.accelerator.save_state(folder / f"{name}-{number}")


TWO_RANKS = [TP, dict(zero_stage=0), dict(zero_stage=1, placement="cpu"), dict(pp_degree=2), dict(placement="cpu")]
FOUR_RANKS = [TP | dict(ep_degree=2), ZERO3 | dict(zero_shard_degree=2), TP | dict(zero_stage=2)]


@pytest.mark.parametrize(
    "names",
    [["combined", "8-bit", "preconditioned"], pytest.param(["muon", "adafactor", "flagged"], marks=pytest.mark.slow)],
)
def test_each_optimizer_steps_as_on_whole_weights_and_resumes_on_any_layout(names, tmp_path):
    on_ranks(2, resume_through, names, [*TWO_RANKS, ZERO3], tmp_path, TIED)


def test_so_do_experts_and_layouts_of_several_axes(tmp_path):
    on_ranks(4, resume_through, ["muon"], FOUR_RANKS, tmp_path, EXPERTS)


@pytest.mark.slow
def test_so_does_8_bit_state_in_more_of_those_layouts(tmp_path):
    layouts = [*FOUR_RANKS, ZERO3 | dict(ep_degree=2), dict(pp_degree=2, ep_degree=2, zero_stage=1)]
    on_ranks(4, resume_through, ["8-bit"], layouts, tmp_path, EXPERTS)


def test_the_state_is_spread_and_few_weights_are_whole_at_once():
    class Watched(kinds.Preconditioned):
        def step(self):
            at_once.append(sum(each.numel() for each in self.param_groups[0]["params"]))
            super().step()

    def run():
        whole_step.ROUND_SIZE = 5000
        loop = Loop(lambda model: Watched(model.parameters()), ZERO3).steps(0)
        owned = [name for name in loop.shapes if loop.optimizer.state.get(loop.model.get_parameter(name))]
        return {name: loop.shapes[name].numel() for name in owned}, len(loop.shapes), max(at_once)

    at_once = []
    (first, count, most), (second, _, _) = on_ranks(2, run)
    assert len(first) + len(second) == len(first | second) == count
    assert sum(first.values()) == pytest.approx(sum(second.values()), rel=0.05)
    assert most <= 5000


def test_the_state_survives_state_dict_and_a_model_that_is_prepared_again():
    def run():
        for name in ("8-bit", "adafactor", "combined"):
            want = Loop(OPTIMIZERS[name], None).steps(0, 1, 2).weights()
            loop = Loop(OPTIMIZERS[name], ZERO3).steps(0)
            if name != "combined":  # loading would part its groups from those of the optimizers inside it
                loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict()))
            gather_model(loop.steps(1).model)
            loop.prepare(dict(pp_degree=2))
            assert_same(loop.steps(2), want, name)

    on_ranks(2, run)


def test_master_weights_are_stepped_whole_and_moved_by_a_schedule_free_optimizer():
    def schedule_free(model):
        return schedulefree.AdamWScheduleFree(model.parameters(), 0.01)

    def script(loop):
        is_schedule_free = hasattr(loop.raw, "eval")
        for number in range(3):
            if is_schedule_free:
                loop.optimizer.train()
            loop.steps(number)
            if is_schedule_free:
                loop.raw.eval()
        return loop

    def run():
        rounded = Job(config=TIED.config, edit=lambda model: model.bfloat16())
        for make in (schedule_free, OPTIMIZERS["adafactor"]):
            exact = script(Loop(make, None, rounded)).weights()
            want = {name: each.bfloat16() for name, each in exact.items()}
            for layout in (dict(zero_stage=0), dict(zero_stage=1), TP, ZERO3 | dict(placement="cpu")):
                got = script(Loop(make, layout, rounded, torch.bfloat16)).weights()
                assert all((got[name] != each).float().mean() < 0.01 for name, each in want.items()), layout

    on_ranks(2, run)


def test_what_owners_cannot_serve_is_refused_on_every_rank():
    class MovesWeights(kinds.Preconditioned):
        def eval(self):
            pass

    def run():
        reasons = {kinds.GloballyClipped: "depends on the others", torch.optim.LBFGS: "closure", MovesWeights: "eval"}
        for kind, reason in reasons.items():
            with pytest.raises(ValueError, match=f"{kind.__name__} is not elementwise.*{reason}.*zero_stage=0"):
                Loop(lambda model, kind=kind: kind(model.parameters()), ZERO3)

        loop = Loop(lambda model: kinds.NormalizedLater(model.parameters()), TP).steps(0, 1)
        with pytest.raises(RuntimeError, match="NormalizedLater was elementwise in its first steps"):
            loop.steps(2)

        loop = Loop(OPTIMIZERS["8-bit"], ZERO3).steps(0)
        torch.save(loop.optimizer.state_dict(), file := io.BytesIO())
        dist.broadcast_object_list(box := [file.getvalue()])
        loop.optimizer.load_state_dict(torch.load(io.BytesIO(box[0])))
        with pytest.raises(ValueError, match="holds only the state that it owns"):
            loop.steps(1)

    on_ranks(2, run)
