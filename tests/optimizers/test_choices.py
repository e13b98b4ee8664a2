"""Which parameters are stepped in slices, which whole and by whom, and which optimizers are refused."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import schedulefree
import torch
from torch import nn
from transformers.training_args import OptimizerNames

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.nested import from_json, to_json
from colo_plugin.comm.dims import ZERO, ParallelDims
from colo_plugin.engine.elementwise import elementwise_among
from colo_plugin.engine.independence import why_not_independent
from colo_plugin.engine.muon import MuonWithAdamW
from colo_plugin.engine.owners import Owners, sources
from colo_plugin.hf.known_optimizers import is_known_to_shard
from colo_plugin.params.spec import DTypes, ParamSpec
from tests.optimizers import kinds
from tests.ranks import on_ranks
from tests.training import DECODER, Job

CPU = torch.device("cpu")


class OwnAdamW(torch.optim.AdamW):
    pass


def parameters():
    return [nn.Parameter(torch.empty(2000, 1000)), nn.Parameter(torch.ones(8))]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (kinds.PerParameter, [True, True]),
        (lambda params: OwnAdamW(params, fused=True), [True, True]),
        (schedulefree.AdamWScheduleFree, [True, True]),
        (schedulefree.RAdamScheduleFree, [True, True]),
        (schedulefree.SGDScheduleFree, [True, True]),
        (kinds.SignOfLargeOnes, [False, True]),
        (kinds.FlaggedInState, [False, True]),
        (kinds.RarelyClipped, [False, False]),
        (kinds.Compiled, [False, False]),
        (kinds.adam_8bit, [False, False]),
        (torch.optim.Adafactor, [False, False]),
    ],
)
def test_only_what_is_shown_to_be_elementwise_gets_slices(make, expected):
    params = parameters()
    optimizer = make(params)
    found = elementwise_among(optimizer, params)
    assert [each in found for each in params] == expected


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (kinds.Preconditioned, None),
        (kinds.FlaggedInState, None),
        (kinds.Compiled, None),
        (kinds.GloballyClipped, "depends on the others"),
        (kinds.KnowsItsParameters, "no attribute 'doubled'"),
        (torch.optim.LBFGS, "closure"),
    ],
)
def test_an_optimizer_that_looks_across_parameters_is_found(make, reason):
    params = parameters()
    optimizer = make(params)
    found = why_not_independent(optimizer, params, CPU)
    assert reason in found if reason else found is None
    assert not optimizer.param_groups[0].get("count")


class Stepping(torch.optim.Optimizer):
    def __init__(self, params, update, lr=0.1):
        super().__init__(params, dict(lr=lr))
        self.update = update
        self.clock = SimpleNamespace(count=0)

    @torch.no_grad()
    def step(self):
        self.clock.count += 1
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                self.update(parameter, self.state[parameter], group["lr"])


def test_a_warm_up_does_not_hide_an_update_that_depends_on_the_shape():
    params = parameters()
    optimizer = Stepping(params, lambda p, state, lr: p.mul_(1 - lr * (p.dim() > 1)).sub_(p.grad), lr=0.0)
    assert elementwise_among(optimizer, params) == {params[1]}


def test_trials_do_not_advance_the_optimizers_helpers():
    params = parameters()
    optimizer = Stepping(params, lambda p, state, lr: p.sub_(p.grad, alpha=lr))
    assert elementwise_among(optimizer, params) == set(params)
    assert why_not_independent(optimizer, params, CPU) is None
    assert optimizer.clock.count == 0


def test_state_inside_a_list_goes_to_owners():
    def update(parameter, state, lr):
        (momentum,) = state.setdefault("momenta", [torch.zeros_like(parameter)])
        parameter.sub_(momentum.add_(parameter.grad), alpha=lr)

    params = parameters()
    optimizer = Stepping(params, update)
    assert not elementwise_among(optimizer, params)
    assert why_not_independent(optimizer, params, CPU) is None


def test_an_optimizer_that_communicates_is_found():
    def update(parameter, state, lr):
        torch.distributed.all_reduce(parameter.grad)
        parameter.sub_(parameter.grad, alpha=lr)

    def run():
        torch.distributed.init_process_group("gloo")
        params = parameters()
        optimizer = Stepping(params, update)
        assert not elementwise_among(optimizer, params)
        return why_not_independent(optimizer, params, CPU)

    assert all("communicates" in reason for reason in on_ranks(2, run))


def test_a_shape_in_the_state_is_saved():
    assert from_json(to_json({"shape": torch.Size([2, 3])}, "w", {}), None) == {"shape": (2, 3)}


def test_the_planner_splits_weights_only_under_optimizers_that_it_knows():
    def is_known(optim="adamw_torch", optimizer=None):
        args = SimpleNamespace(optim=OptimizerNames(optim))
        return is_known_to_shard(SimpleNamespace(args=args, optimizer=optimizer, optimizer_cls_and_kwargs=None))

    assert all(map(is_known, ["adafactor", "adamw_bnb_8bit", "paged_adamw_32bit", "schedule_free_adamw"]))
    assert not any(map(is_known, ["lomo", "galore_adamw_layerwise"]))
    assert is_known(optimizer=torch.optim.Muon(parameters()[:1]))
    assert not is_known(optimizer=torch.optim.LBFGS(parameters()))


def test_each_copy_of_a_stage_spreads_its_weights_evenly_in_bounded_rounds():
    dims = ParallelDims(pp=4, dp_replicate=8, dp_shard=8, tp=4)
    spec = ParamSpec("w", torch.Size([1]), DTypes.of(torch.float32), True, None, (1,), None, 1, False, ZERO, ())
    owners = Owners(dims, round_size=100)
    in_round = Counter()
    for size in sorted([90, 40, 10] * 200, reverse=True):
        copies = owners.add(replace(spec, shape=torch.Size([size])))
        assert len(copies) == 8 and all(each.owner in each.ranks and len(each.ranks) == 32 for each in copies)
        in_round.update({(each.owner, each.round): size for each in copies})
    assert set(owners.loads) == set(range(256, 512))
    assert max(owners.loads.values()) - min(owners.loads.values()) <= 10
    assert max(in_round.values()) <= 100


def test_overlapping_slices_are_sent_once():
    block = (((0, 10),),)
    held = {0: Extent(block, 0, 6), 1: Extent(block, 0, 4), 2: Extent(block, 6, 10), 3: Extent(block, 4, 10)}
    assert sources(held, owner=1) == {0: Extent(block, 0, 6), 3: Extent(block, 6, 10)}


def test_the_recipes_muon_takes_the_steps_of_torchs_two_optimizers():
    job = Job(config=DECODER | dict(num_hidden_layers=1))

    def run(make):
        model = job.model()
        optimizer = make(model)
        for _ in range(3):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return model.state_dict()

    ((got, want),) = on_ranks(1, lambda: (run(lambda model: MuonWithAdamW(model, 0.01)), run(kinds.muon_beside_adamw)))
    torch.testing.assert_close(got, want)
