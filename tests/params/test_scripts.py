"""Particular things that scripts do with parameters, each beside the stock Trainer or plain torch."""

import copy
import io
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from transformers import Trainer, TrainerCallback
from trl import BEMACallback

from colo_plugin import ColoPlugin, gathered
from colo_plugin.comm.group import Group
from tests.oracle import Oracle, each_layout
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_fails_everywhere, assert_same_updates, saved_weights, train

SHALLOW = Job(config=DECODER | dict(num_hidden_layers=2))
ONE_HEAD = dict(num_key_value_heads=1)
IDS = torch.arange(3, 15).view(2, 6)
SPLIT = [dict(tp_degree=2), dict(pp_degree=2), dict(zero_stage=3), dict(zero_stage=1)]


def callback(**events):
    return type("Script", (TrainerCallback,), {name: lambda _, *a, f=f, **k: f(*a, **k) for name, f in events.items()})


def prepare(layout, make_optimizer, model=None):
    """With `None`, plain torch."""
    model = model or SHALLOW.model()
    optimizer = make_optimizer(model)
    if layout is None:
        return model, optimizer, torch.Tensor.backward
    accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(**{"tp_degree": 1} | layout)])
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    _, *optimizers = accelerator.prepare(model, *optimizers)
    return model, optimizers if isinstance(optimizer, list) else optimizers[0], accelerator.backward


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2)


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss


def weights_of(model):
    with gathered(model):
        return {name: value.clone() for name, value in model.state_dict().items()}


def assert_like_torch(script, num_ranks, layouts):
    def run():
        want = script(None)
        for layout in layouts:
            torch.testing.assert_close(script(layout), want, rtol=1e-3, atol=1e-5, msg=f"{layout}: {{}}".format)

    on_ranks(num_ranks, run)


class Watched(Trainer):
    """Reads as `wandb.watch(log="all")` does, on the main process alone. TRL's BEMA runs beside it."""

    def train(self, **options):
        self.gradients, self.weights = {}, {}
        self.add_callback(BEMACallback(update_freq=1))
        self.add_callback(callback(on_train_begin=self.watch))
        return super().train(**options)

    def watch(self, *_, model, **__):
        def note(found, name, tensor):
            flat = tensor.detach().clone().reshape(-1)
            if flat.isfinite().any():
                found.setdefault(name, []).append(flat.histc(4))

        def note_weights(*_):
            for name, parameter in model.named_parameters():
                note(self.weights, name, parameter.data.cpu())

        if self.is_world_process_zero():
            model.register_forward_hook(note_weights)
            for name, parameter in model.named_parameters():
                parameter.register_hook(lambda grad, name=name: note(self.gradients, name, grad.data))


def first_readings(trainer):
    if trainer.is_world_process_zero():
        first = [{name: values[0] for name, values in found.items()} for found in (trainer.gradients, trainer.weights)]
        return *first, saved_weights(f"{trainer.args.output_dir}/bema")


WATCHED = Oracle(replace(SHALLOW, trainer=Watched, after=first_readings))


@each_layout()
def test_a_logger_on_one_rank_sees_whole_tensors_and_bema_saves_stocks_average(num_ranks, plugin):
    result, want, start = WATCHED.run
    (rank, *_), got = train(WATCHED.job, num_ranks, plugin)
    assert_same_updates(start, got, want)
    (gradients, weights, average), stock = rank["after"], result["after"]
    assert_same_updates(start, average, stock[2])
    torch.testing.assert_close(gradients, stock[0], rtol=0, atol=2)
    seen = weights if "pp_degree" in plugin else stock[1]  # another stage's weights read as NaN
    torch.testing.assert_close(weights, {name: stock[1][name] for name in seen})


def test_elementwise_work_communicates_nothing(monkeypatch):
    def script(layout):
        model, optimizer, backward = prepare(layout, adam)
        backward(loss_of(model))
        optimizer.step()
        with monkeypatch.context() as patches, torch.no_grad():
            for name in ("_start", "_decide", "exchange", "broadcast", "all_gather_object"):
                patches.setattr(Group, name, None)
            for parameter in model.parameters():
                average = parameter.detach().clone().mul_(0.5).add_(parameter, alpha=0.25)
                parameter.data = average.clamp(-0.1, 0.1)
                parameter.grad.mul_(2).add_(parameter)
                optimizer.state[parameter]["exp_avg"].copy_(parameter.grad)
        optimizer.step()
        return weights_of(model)

    assert_like_torch(script, 2, SPLIT)


def test_two_optimizers_a_thawed_layer_and_a_new_group_train_like_torch():
    def script(layout):
        model = SHALLOW.model()
        late, head = model.model.layers[0].requires_grad_(False), model.lm_head.weight

        def two(model):
            body = [each for each in model.model.parameters() if each.requires_grad]
            return [torch.optim.AdamW(body, lr=1e-2, eps=1e-2), torch.optim.SGD([head], lr=0.1, momentum=0.9)]

        model, optimizers, backward = prepare(layout, two, model)
        for step in range(4):
            if step == 1:
                optimizers[0].add_param_group({"params": list(late.requires_grad_().parameters()), "lr": 3e-2})
            backward(loss_of(model))
            for optimizer in optimizers[: 1 + step % 2]:  # the second takes two steps' gradients at once
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(model)

    assert_like_torch(script, 2, [*SPLIT, dict(zero_stage=2, placement="cpu")])


class Interpolating(torch.optim.SGD):
    """Moves the weights in `eval()` and back in `train()`, as schedule-free optimizers do."""

    @torch.no_grad()
    def move(self, factor):
        for parameter in self.param_groups[0]["params"]:
            if "momentum_buffer" in self.state[parameter]:
                parameter.add_(self.state[parameter]["momentum_buffer"], alpha=factor)

    def eval(self):
        self.move(0.1)


def test_an_optimizer_that_moves_weights_outside_its_step_reaches_every_rank():
    def script(layout):
        model, optimizer, backward = prepare(layout, lambda model: Interpolating(model.parameters(), 0.1, 0.9))
        backward(loss_of(model))
        optimizer.step()
        optimizer.eval()
        return weights_of(model), loss_of(model).item()

    assert_like_torch(script, 2, SPLIT)


def test_an_edit_of_a_bf16_weight_reaches_the_master_and_leaves_the_rest_precise():
    def run():
        for layout in [*SPLIT, dict(placement="cpu")]:
            model = SHALLOW.model().bfloat16()
            model, optimizer, _ = prepare(layout, lambda model: torch.optim.SGD(model.parameters(), 1.0), model)
            for step in range(8):
                for parameter in (model.model.norm.weight, model.lm_head.weight):
                    if not step:
                        parameter.data.fill_(1)
                    parameter.data[0] = 3.0
                    parameter.grad = torch.full_like(parameter, 2**-10)  # a quarter of a bf16 step
                optimizer.step()
                optimizer.zero_grad()
            for name in ("model.norm.weight", "lm_head.weight"):
                weight = weights_of(model)[name]
                assert (weight[0] == 3).all() and (weight[1:] == 1 - 2**-7).all(), layout

    on_ranks(2, run)


def test_a_penalty_on_the_weights_trains_like_torch_or_is_refused():
    def script(layout):
        model, optimizer, backward = prepare(layout, adam, replace(SHALLOW, config=SHALLOW.config | ONE_HEAD).model())
        backward(loss_of(model) + sum(each.norm() + each.square().sum() for each in model.parameters()) / 10)
        optimizer.step()
        return weights_of(model)

    assert_like_torch(script, 2, [dict(tp_degree=2), dict(zero_stage=1), dict(placement="cpu")])
    with pytest.raises(Exception, match="only its use inside the model's forward has a gradient"):
        on_ranks(2, script, dict(zero_stage=3))


def test_where_nothing_is_split_torch_works_as_it_is():
    def script(layout):
        temperature = nn.Parameter(torch.tensor(1.0))
        model, optimizer, backward = prepare(layout, lambda m: torch.optim.AdamW([*m.parameters(), temperature], eps=1))
        grads = torch.autograd.grad(loss_of(model), list(model.parameters()))
        assert all(parameter.grad is None for parameter in model.parameters())
        outputs = model(input_ids=IDS, labels=IDS)
        backward(outputs.loss * temperature)
        optimizer.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        optimizer.load_state_dict(copy.deepcopy(state))
        optimizer.step()

        other, lbfgs, backward = prepare(layout, lambda model: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3))

        def closure():
            lbfgs.zero_grad()
            backward(loss := loss_of(other))
            return loss

        losses = [lbfgs.step(closure).item() for _ in range(2)]
        return grads, outputs.logits + 0, state["state"], weights_of(model), temperature, losses

    assert_like_torch(script, 1, [{}])


def test_inside_gathered_the_model_runs_with_the_edits_and_one_ranks_edit_reaches_all():
    def script(layout):
        model, optimizer, backward = prepare(layout, adam)
        weight = model.lm_head.weight
        with torch.no_grad(), gathered(model):
            backup, weight.data = weight.data, weight.data * 2
            inside = loss_of(model).item()
            weight.data = backup
            if layout is None or dist.get_rank() == 1:
                model.model.norm.weight.mul_(2)
                model.model.layers[0].mlp.up_proj.weight[0] = 1
        backward(loss_of(model))
        optimizer.step()
        return inside, weights_of(model)

    assert_like_torch(script, 2, [*SPLIT, {}])


def test_save_state_inside_gathered_keeps_the_optimizer(tmp_path):
    def run():
        accelerator, model = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=3)]), SHALLOW.model()
        model, optimizer = accelerator.prepare(model, adam(model))
        accelerator.backward(loss_of(model))
        optimizer.step()
        with gathered(model):
            accelerator.save_state(tmp_path / "state")
        moment = optimizer.state[model.lm_head.weight]["exp_avg"].clone()
        optimizer.state.clear()
        accelerator.load_state(tmp_path / "state")
        assert torch.equal(optimizer.state[model.lm_head.weight]["exp_avg"], moment)

    on_ranks(2, run)


def test_step_hooks_see_the_models_own_parameters_before_and_after_the_whole_update():
    def script(layout):
        norms = []

        def hooked(model):
            optimizer, parameters = adam(model), list(model.parameters())
            optimizer.register_step_pre_hook(lambda *_: norms.append(nn.utils.clip_grad_norm_(parameters, 0.1)))
            optimizer.register_step_post_hook(lambda *_: norms.extend(each.detach().norm() for each in parameters))
            return optimizer

        model, optimizer, backward = prepare(layout, hooked)
        backward(loss_of(model))
        optimizer.step()
        return norms, weights_of(model)

    assert_like_torch(script, 2, SPLIT)


def test_half_precision_hides_its_loss_scale_and_keeps_hooks_edits_and_precise_state():
    def script(layout, dtype):
        model, optimizer, backward = prepare(layout, adam, SHALLOW.model().to(dtype))
        weight, seen = model.lm_head.weight, []

        def freeze_rows(grad):
            seen.append(grad.float().norm())
            grad[:30] = 0

        weight.register_hook(freeze_rows)
        backward(loss_of(model) / 64)
        assert not weight.grad.abs().mul(torch.arange(67).view(-1, 1) < 30).any()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).float())
        optimizer.step()
        moment = optimizer.state[weight]["exp_avg_sq"].clone()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.zero_grad()
        assert torch.equal(optimizer.state[weight]["exp_avg_sq"].float(), moment.float())
        return seen

    def run():
        want = script(None, torch.float32)
        for layout, dtype in [({}, torch.float16), (SPLIT[3], torch.float16), (SPLIT[2], torch.bfloat16)]:
            torch.testing.assert_close(script(layout, dtype), want, rtol=0.03, atol=0)

    on_ranks(2, run)


def test_a_share_is_never_saved_or_assigned_as_the_whole():
    def run():
        for layout in SPLIT[::2]:
            model, _, _ = prepare(layout, adam)
            weight = model.lm_head.weight
            for misuse in (
                lambda: torch.save(model.state_dict(), io.BytesIO()),  # noqa: B023
                lambda: setattr(torch.zeros(67, 48), "data", weight.detach()),  # noqa: B023
                lambda: setattr(weight, "data", torch.zeros(3)),  # noqa: B023
                lambda: setattr(model.lm_head, "weight", nn.Parameter(torch.zeros(67, 48))),  # noqa: B023
                lambda: torch.autograd.grad(loss_of(model), [weight]),  # noqa: B023
            ):
                with pytest.raises((RuntimeError, ValueError), match=r"colo_plugin\.gathered"):
                    misuse()

    on_ranks(2, run)


@pytest.mark.parametrize(("step", "plugin"), [(1, SPLIT[0]), (3, SPLIT[2]), (1, SPLIT[3])], ids=str)
def test_an_edit_on_the_main_process_alone_is_refused_at_the_next_step_or_save(step, plugin):
    def edit(args, state, *_, model, **__):
        if state.is_world_process_zero and state.global_step == step:
            model.lm_head.weight.data.zero_()

    job = replace(SHALLOW, options=dict(callbacks=[callback(on_step_end=edit)]))
    assert_fails_everywhere(job, 2, "lm_head.weight", "some ranks only", **plugin)


def test_a_run_that_thawed_a_layer_resumes(tmp_path):
    def thaw(args, state, *_, model, **__):
        model.lm_head.requires_grad_(state.global_step >= 1)

    class Frozen(Trainer):
        def create_optimizer(self, model=None):
            self.model.lm_head.requires_grad_(False)
            self.optimizer = adam(self.model)

    options = dict(callbacks=[callback(on_step_begin=thaw)])
    job = replace(SHALLOW, trainer=Frozen, options=options, args=dict(save_strategy="steps", save_steps=2))
    _, want = train(job, 2, dict(tp_degree=2), tmp_path)
    _, got = train(job, 2, dict(pp_degree=2), resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(got, want)
