"""What scripts do to parameters, gradients and optimizer state. Each runs alike on a plain and on a sharded model."""

import random
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from colo_plugin import gathered

BETWEEN_STEPS, WITH_GRADIENTS, REFUSABLE = [], [], []


@dataclass
class Script:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    shapes: dict  # whole, by name
    held: dict  # the parameters, as they were taken before the model was prepared
    seed: int
    log: list
    name: str = ""  # of the parameter that was last picked
    readings: list = field(default_factory=list)
    handles: list = field(default_factory=list)
    kept: dict = field(default_factory=dict)

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self.generator = torch.Generator().manual_seed(self.seed)

    def pick(self):
        self.name = self.random.choice(sorted(self.held))
        return self.held[self.name]

    def noise(self):
        """As large as the parameter that was last picked, and whole."""
        return torch.randn(self.shapes[self.name], generator=self.generator).to(self.held[self.name].device)

    def read(self, value):
        self.readings.append(value.item() if torch.is_tensor(value) else float(value))


def cloned(state):
    """The virtual GPU cannot deep-copy a tensor."""
    return tree_map_only(torch.Tensor, torch.clone, state)


def action(kinds):
    return lambda function: kinds.append(function) or function


def on_gradient(function):
    def run(script):
        parameter = script.pick()
        script.read(parameter.grad is None)
        if parameter.grad is not None:
            function(script, parameter)

    run.__name__ = function.__name__
    return action(WITH_GRADIENTS)(run)


def on_state(function):
    def run(script):
        parameter = script.pick()
        script.read(len(script.optimizer.state.get(parameter, ())))
        if script.optimizer.state.get(parameter):
            function(script, parameter, script.optimizer.state[parameter])

    run.__name__ = function.__name__
    return action(BETWEEN_STEPS)(run)


@action(BETWEEN_STEPS)
def clamp(script):
    script.pick().data.clamp_(-0.1, 0.9)


@action(BETWEEN_STEPS)
def add_whole_noise(script):
    with torch.no_grad():
        script.pick().add_(script.noise(), alpha=0.01)


@action(BETWEEN_STEPS)
def assign_whole(script):
    parameter = script.pick()
    parameter.data = script.noise() / 10


@action(BETWEEN_STEPS)
def assign_derived(script):
    parameter = script.pick()
    parameter.data = torch.where(parameter.data.abs() < 0.02, 0.0, parameter.data * 0.9)


@action(BETWEEN_STEPS)
def augmented_assignment(script):
    script.pick().data *= 1.05


@action(BETWEEN_STEPS)
def set_rows(script):
    script.pick().data[1::3] = 0.05


@action(BETWEEN_STEPS)
def initialize_again(script):
    torch.manual_seed(script.seed)
    nn.init.normal_(script.pick(), std=0.1)


@action(BETWEEN_STEPS)
def swap_and_keep_the_old(script):
    """The old values are an alias, with no clone, and come back at the next call."""
    if "swapped" in script.kept:
        parameter, backup = script.kept.pop("swapped")
        parameter.data = backup
        return
    parameter = script.pick()
    script.kept["swapped"] = parameter, parameter.data
    parameter.data = parameter.data * 0.5


@action(BETWEEN_STEPS)
def trade_values(script):
    mlp = script.model.model.layers[1].mlp
    mlp.up_proj.weight.data, mlp.gate_proj.weight.data = mlp.gate_proj.weight.data, mlp.up_proj.weight.data


@action(BETWEEN_STEPS)
def average(script):
    parameters = [parameter.detach() for parameter in script.model.parameters()]
    shadow = script.kept.setdefault("average", [(parameter * 0.9).clone() for parameter in parameters])
    torch._foreach_lerp_(shadow, parameters, 0.5)
    if script.random.random() < 0.5:
        torch._foreach_copy_(parameters, shadow)


@action(BETWEEN_STEPS)
def rewind(script):
    if "state_dict" in script.kept:
        script.model.load_state_dict(script.kept.pop("state_dict"))
    else:
        script.kept["state_dict"] = cloned(script.model.state_dict())


@action(BETWEEN_STEPS)
def read_statistics(script):
    parameter = script.pick()
    for value in (parameter.norm(), parameter.abs().max(), parameter.data.mean(), parameter.std(), parameter.numel()):
        script.read(value)
    script.read(torch.linalg.vector_norm(parameter, 1))
    script.read(parameter.isnan().any())
    script.read(torch.equal(parameter, parameter.detach().clone()))


@action(BETWEEN_STEPS)
def copy_out(script):
    parameter = script.pick()
    script.read((script.noise().copy_(parameter.detach()) * script.noise()).sum())


@action(BETWEEN_STEPS)
def edit_gathered(script):
    parameter = script.pick()
    with torch.no_grad(), gathered(script.random.choice([script.model, [parameter]])):
        script.read(type(parameter) is nn.Parameter)
        parameter.copy_(parameter.roll(5, -1).flip(0))


@action(BETWEEN_STEPS)
def freeze_or_thaw(script):
    parameter = script.pick()
    parameter.requires_grad_(not parameter.requires_grad)


@action(BETWEEN_STEPS)
def add_hook(script):
    parameter = script.pick()
    mask = script.noise() > 0
    if parameter.requires_grad:
        script.handles.append(parameter.register_hook(lambda grad: grad.flip(-1) * mask))


@action(BETWEEN_STEPS)
def add_post_accumulate_hook(script):
    parameter = script.pick()
    mask = script.noise() > 0

    def hook(parameter):
        parameter.grad.mul_(mask)

    if parameter.requires_grad:
        script.handles.append(parameter.register_post_accumulate_grad_hook(hook))


@action(BETWEEN_STEPS)
def remove_hook(script):
    if script.handles:
        script.handles.pop().remove()


@on_state
def scale_moment(script, parameter, state):
    script.read(state["step"])
    script.read(state["exp_avg"].norm())
    state["exp_avg"].mul_(-1)


@on_state
def replace_moment(script, parameter, state):
    state["exp_avg_sq"] = torch.full_like(parameter, 0.01)
    state["exp_avg"] = script.noise() / 100


@on_state
def replace_moment_data(script, parameter, state):
    state["exp_avg"].data = state["exp_avg"].data / 2


@on_state
def use_moment(script, parameter, state):
    parameter.data.add_(state["exp_avg"])


@on_state
def forget_state(script, parameter, state):
    del script.optimizer.state[parameter]


@action(BETWEEN_STEPS)
def rewind_optimizer(script):
    if "optimizer" in script.kept:
        script.optimizer.load_state_dict(script.kept.pop("optimizer"))
    else:
        script.kept["optimizer"] = cloned(script.optimizer.state_dict())


@on_gradient
def scale_gradient(script, parameter):
    parameter.grad.mul_(script.noise())


@on_gradient
def replace_gradient(script, parameter):
    parameter.grad = parameter.grad * 0.1 + parameter.detach() * 0.01


@on_gradient
def replace_gradient_data(script, parameter):
    parameter.grad.data = parameter.grad.data * (script.noise() > 0)


@on_gradient
def assign_whole_gradient(script, parameter):
    parameter.grad = script.noise() / 100


@on_gradient
def drop_gradient(script, parameter):
    parameter.grad = None


@on_gradient
def zero_gradient_rows(script, parameter):
    parameter.grad[::2] = 0


@on_gradient
def edit_gathered_gradient(script, parameter):
    with gathered(parameter, with_grads=True):
        parameter.grad = parameter.grad.roll(3, 0)


@action(REFUSABLE)
def multiply(script):
    parameter = script.pick().detach()
    script.read((parameter @ script.noise().flatten()[: script.shapes[script.name][-1]]).sum())


@action(REFUSABLE)
def edit_a_view(script):
    script.pick().data[1:3].zero_()


@action(REFUSABLE)
def sort_in_place(script):
    script.pick().data.cumsum_(0).mul_(0.1)


def read_gradients(script):
    """For the finished gradient only. Between microbatches, a replica may show its own, as under DDP."""
    parameters = list(script.model.parameters())
    script.read(nn.utils.clip_grad_norm_(parameters, 0.5))
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if script.kept.get("gradients"):  # they outlive zero_grad
        script.read(script.kept["gradients"][0].abs().sum())
    script.kept["gradients"] = [grad.detach() for grad in grads]
