from dataclasses import replace

import pytest
import torch
from transformers import Trainer

from colo_plugin.comm.group import Group
from tests.oracle import Oracle
from tests.training import Job
from tests.zero.jobs import branching_job, check, plain_job

PLAIN, BRANCHING = Oracle(plain_job()), Oracle(branching_job())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_shards_its_part_over_the_collectives_that_nccl_uses(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(Group, "open_window", lambda *_: None)
    whole = sum(tensor.nbytes for tensor in PLAIN.run[1].values())
    for rank in check(PLAIN, tmp_path, 2, zero_stage=stage):
        at_rest = rank["last_step"]["timeline"][-1]
        shares = [at_rest[kind] / whole for kind in ("parameters", "gradients", "optimizer")]
        assert shares == pytest.approx([0.5 if stage == 3 else 1, 0.5 if stage >= 2 else 1, 1], abs=0.03)


@pytest.mark.parametrize(("num_ranks", "stage"), [(2, 0), (2, 1), (2, 2), (4, 3)])
def test_layers_that_a_rank_or_a_step_skips_cause_no_hang(num_ranks, stage, tmp_path):
    check(BRANCHING, tmp_path, num_ranks, zero_stage=stage)


def test_ranks_may_run_different_numbers_of_forward_passes(tmp_path):
    class SometimesTwice(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training and inputs["input_ids"].sum() % 2:
                with torch.no_grad():
                    model(**inputs)
            return super().compute_loss(model, inputs, *args, **kwargs)

    check(PLAIN, tmp_path, 2, replace(PLAIN.job, trainer=SometimesTwice), zero_stage=3)


def with_optimizer(make):
    def make_trainer(model, **options):
        return Trainer(model=model, optimizers=(make(model), None), **options)

    return Job(trainer=make_trainer)


class SoftSign(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, weight_decay=0.0):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.5)
                parameter -= group["lr"] * (mean / (mean.abs() + 0.01) + group["weight_decay"] * parameter)


def in_three_groups(model):
    """Each layer's chunk is shared by two groups, and by a weight that the optimizer does not have."""
    named = [(name, parameter) for name, parameter in model.named_parameters() if "o_proj" not in name]
    return SoftSign([
        dict(params=[p for name, p in named if "mlp" in name], weight_decay=0.5),
        dict(params=[p for name, p in named if "self_attn" in name], lr=0.03),
        dict(params=[p for name, p in named if "mlp" not in name and "self_attn" not in name]),
    ])  # fmt: skip


OWN_OPTIMIZER = Oracle(replace(with_optimizer(in_three_groups), args=dict(max_grad_norm=0)))


@pytest.mark.parametrize("plugin", [dict(zero_stage=1), dict(zero_stage=3, placement="cpu")], ids=["1", "3-cpu"])
def test_a_users_optimizer_and_its_groups_are_kept(plugin, tmp_path):
    check(OWN_OPTIMIZER, tmp_path, 2, **plugin)
