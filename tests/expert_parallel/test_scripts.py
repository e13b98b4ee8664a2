"""What a script does with experts that the ranks have shared out."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from colo_plugin import gather_model, gathered, lazy_loading
from colo_plugin.checkpoint.extent import Extent, covers
from colo_plugin.tensor import on_disk
from tests.expert_parallel.jobs import experts_of, moe_job
from tests.oracle import Oracle
from tests.ranks import on_ranks
from tests.training import assert_fails_everywhere, pad, token_rows

slow = pytest.mark.slow


class Regularised(Trainer):
    def compute_loss(self, model, inputs, **options):
        # Each replica's loss is a share of the step's.
        share = self.accelerator.num_processes / 4
        return super().compute_loss(model, inputs, **options) + 0.1 * share * experts_of(self.model).down_proj.norm()


class Reader(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        weight = experts_of(model).gate_up_proj
        self.seen += [weight.norm().item(), weight.grad.norm().item()]
        with gathered(weight, with_grads=True), torch.no_grad():
            self.seen.append(weight.grad[:, 0, 0].clone())
            weight[-1] *= 0.5


def hook(model):
    mask = torch.arange(5).view(5, 1, 1) % 2
    experts_of(model, 1).down_proj.register_hook(lambda grad: grad * mask)
    experts_of(model, 1).gate_up_proj.register_post_accumulate_grad_hook(lambda weight: None)
    model.model.norm.weight.register_hook(lambda grad: grad * 2)
    return model


def read_everything(trainer):
    model, batch = trainer.model.eval(), pad(token_rows(2, seed=1))
    seen = trainer.pop_callback(Reader).seen
    weight, watched = experts_of(model, 1).down_proj, []
    is_watching = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    if is_watching:  # as `wandb.watch` does
        handle = model.register_forward_hook(lambda *_: watched.append(weight.data + 0))
    with torch.no_grad():
        model(**batch)
        whole = torch.empty(5, 48, 24).copy_(weight)
    if is_watching:
        handle.remove()
        torch.testing.assert_close(watched[-1], whole)
    if hasattr(trainer, "colo"):
        model = gather_model(model)
    return seen, whole, model(**batch).logits.detach()


SCRIPT = dict(edit=hook, options=dict(callbacks=[Reader]), after=read_everything)


def test_a_penalty_hooks_norms_and_gathering_see_all_the_experts():
    Oracle(moe_job(trainer=Regularised, **SCRIPT)).check(2, ep_degree=2)


@slow
@pytest.mark.parametrize(
    "plugin", [dict(tp_degree=2), dict(zero_stage=3), dict(pp_degree=2), dict(cp_degree=4)], ids=str
)
def test_they_do_in_other_layouts_too(plugin):
    Oracle(moe_job(**SCRIPT)).check(4, ep_degree=2, **plugin)


def test_other_code_in_the_model_cannot_take_a_ranks_experts_for_all():
    def read_in_a_hook(model):
        experts_of(model).register_forward_hook(lambda module, _, output: output + module.down_proj.mean())
        return model

    assert_fails_everywhere(moe_job(edit=read_in_a_hook), 2, "only their own forward can read it", ep_degree=2)


def generate_unequal_lengths(trainer):
    model, index = trainer.model.eval(), trainer.accelerator.process_index

    def generate(replica):
        prompt = torch.arange(3, 7 + replica).view(1, -1)
        return model.generate(prompt, max_new_tokens=2 + 3 * replica, do_sample=False).tolist()

    if not hasattr(trainer, "colo"):
        return [generate(0), generate(1)]
    return trainer.accelerator.gather_for_metrics([generate(index % 2)], use_gather_object=True)[:2]


GENERATING = Oracle(moe_job(after=generate_unequal_lengths))


@pytest.mark.parametrize(
    ("num_ranks", "plugin"),
    [
        (2, dict(zero_stage=3)),
        pytest.param(4, dict(pp_degree=2), marks=slow),
        pytest.param(4, dict(tp_degree=2), marks=slow),
        pytest.param(4, dict(cp_degree=2, ep_degree=4), marks=slow),
    ],
)
def test_ranks_may_finish_generating_at_different_tokens(num_ranks, plugin):
    GENERATING.check(num_ranks, **dict(ep_degree=2) | plugin)


def test_a_rank_reads_only_its_own_experts_from_the_file(tmp_path, monkeypatch):
    def load():
        read, sizes = on_disk._Stored.read, []

        def counting(stored, dtype, rows):
            sizes.append((values := read(stored, dtype, rows)).numel())
            return values

        monkeypatch.setattr(on_disk._Stored, "read", counting)
        with lazy_loading():
            model = AutoModelForCausalLM.from_pretrained(tmp_path)
        trainer = moe_job(edit=lambda _: model).make_trainer(tmp_path / "run", 2, dict(ep_degree=2))
        trainer.evaluate(token_rows(4))
        own = [weight.to_local().detach().clone() for name, weight in model.named_parameters() if "experts" in name]
        return sum(sizes), own

    def save():
        (model := moe_job().model()).save_pretrained(tmp_path)
        return [weight.detach() for name, weight in model.named_parameters() if "experts" in name]

    (wholes,) = on_ranks(1, save)
    for (num_read, own), rows in zip(on_ranks(2, load), (slice(3), slice(3, 5)), strict=True):
        torch.testing.assert_close(own, [whole[rows] for whole in wholes], rtol=0, atol=0)
        assert num_read == sum(weight.numel() for weight in own)


def test_a_checkpoint_that_lacks_one_block_of_the_ep_and_tp_grid_is_noticed():
    halves = [((0, 2),), ((2, 4),)]
    extents = [Extent((rows, columns), 0, 4) for rows in halves for columns in halves]
    assert covers((4, 4), extents)
    assert not covers((4, 4), extents[1:])
