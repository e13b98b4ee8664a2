"""Optimizers of the kinds that scripts bring along."""

import bitsandbytes as bnb
import torch
from torch.optim import Optimizer


class PerParameter(Optimizer):
    """SGD along `direction`."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, dict(lr=lr, count=0))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                parameter.sub_(self.direction(parameter, group), alpha=group["lr"])

    def direction(self, parameter, group):
        return parameter.grad / group["count"]


class Preconditioned(PerParameter):
    """It keeps a list of matrices, counts steps in its groups, and assigns to `.data`."""

    def direction(self, parameter, group):
        grad = parameter.grad.view(len(parameter), -1)
        factors = self.state[parameter].setdefault("factors", [grad.new_zeros(len(grad), len(grad))])
        factors[0] += grad @ grad.T
        parameter.data = parameter.data * 0.99
        return (factors[0] @ grad / factors[0].norm() / group["count"]).view_as(parameter)


class SignOfLargeOnes(PerParameter):
    def direction(self, parameter, group):
        return parameter.grad.sign() if parameter.numel() > 10**6 else parameter.grad


class RarelyClipped(PerParameter):
    def direction(self, parameter, group):
        return parameter.grad / (parameter.grad.norm() / 1e9).clamp(min=1)


@torch.compile(fullgraph=True, backend="eager")
def normalized(grad):
    return grad / grad.norm()


class Compiled(PerParameter):
    def direction(self, parameter, group):
        return normalized(parameter.grad)


class NormalizedLater(PerParameter):
    def direction(self, parameter, group):
        return parameter.grad / parameter.grad.norm() if group["count"] > 2 else parameter.grad


class GloballyClipped(PerParameter):
    def step(self, closure=None):
        grads = [each.grad for group in self.param_groups for each in group["params"] if each.grad is not None]
        self.factor = 1 / max(float(torch.nn.utils.get_total_norm(grads)), 100.0)
        super().step()

    def direction(self, parameter, group):
        return parameter.grad * self.factor


class FlaggedInState(PerParameter):
    """Its constructor notes each parameter's rule in the state."""

    def __init__(self, params):
        super().__init__(params := list(params))
        for parameter in params:
            self.state[parameter]["normalize"] = parameter.dim() == 2

    def direction(self, parameter, group):
        return parameter.grad / parameter.grad.norm() if self.state[parameter]["normalize"] else parameter.grad


class KnowsItsParameters(PerParameter):
    def __init__(self, params):
        super().__init__(params := list(params))
        self.doubled = {id(params[0])}

    def direction(self, parameter, group):
        return parameter.grad * (1 + (id(parameter) in self.doubled))


class Combined(Optimizer):
    def __init__(self, *optimizers):
        super().__init__([group for each in optimizers for group in each.param_groups], {})
        self.optimizers = optimizers

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step()


def muon_beside_adamw(model, lr=0.01):
    named = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    hidden = {name: each for name, each in named if "layers" in name and each.dim() == 2}
    rest = [each for name, each in named if name not in hidden]
    return Combined(
        torch.optim.Muon(hidden.values(), lr, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr, weight_decay=0),
    )


def adam_8bit(params):
    """Small tensors are quantized too."""
    return bnb.optim.AdamW(params, lr=0.01, eps=0.01, optim_bits=8, min_8bit_size=300)
