"""A `TokenShard` gives the values and gradients of the whole tensor, whatever is done with it."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from colo_plugin.comm.group import Group
from colo_plugin.ops.tokens.shard import split_tokens, whole_of
from colo_plugin.params.token_group import TokenGroup
from tests.ranks import on_connected_ranks

ROWS, LENGTH, WIDTH = 2, 11, 6
IDS = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH) * 5 % WIDTH


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w[0]

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w[0], functional.pad((grad * x).sum((0, 1))[None], (0, 0, 0, WIDTH - 1))


def edited(edit):
    def run(x, w):
        y = x * w[1]
        edit(y, w)
        return y

    return run


def filled(x, w):
    buffer = x.new_zeros(ROWS, LENGTH, 2 * WIDTH)
    buffer[..., :WIDTH].copy_(x)
    buffer[..., WIDTH:] = x @ w
    return buffer


def hooked(x, w):
    y = x @ w
    y.register_hook(lambda grad: grad / grad.norm())
    return y.sin()


def with_no_graph_before(x, w):
    with torch.no_grad():
        frozen = x.tanh()
    return Scale.apply(frozen, w) + x


def shifted_copy_edited(x, w):
    y = x @ w
    y[:, :-1].contiguous().div_(2)
    y[:, 1:].reshape(-1, WIDTH).mul_(3)
    return y


def view_of_edited(x, w):
    y = x @ w
    first = y[:, 0]
    y += 1
    return y * first[:, None]


def hooked_after_gathering(x, w):
    y = (x @ w).cumsum(1)
    y.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
    return y * x


def perturbed(x, w):
    y, leaf = x @ w, x.detach().requires_grad_()
    (direction,) = torch.autograd.grad(y.sin().sum(), y, retain_graph=True)
    leaf.cos().mean().backward()
    return y * direction + leaf.grad


LOCAL = {
    "copy of a slice edited": shifted_copy_edited,
    "first entry of a cache": lambda x, w: torch.cat([x.new_empty(0), x @ w], -2),
    "pointwise": lambda x, w: torch.min(x, w[0]).exp() * torch.arange(x.shape[1]).view(-1, 1) / x.shape[1],
    "norm": lambda x, w: functional.layer_norm(x, [WIDTH], w[0]) * x.pow(2).mean(-1, keepdim=True),
    "heads": lambda x, w: (x @ w).view(ROWS, LENGTH, 2, 3).transpose(1, 2)[:, :, None].expand(-1, -1, 2, -1, -1),
    "flattened": lambda x, w: functional.linear(x.view(-1, WIDTH), w).topk(2).values.T.reshape(-1, 1),
    "repeated": lambda x, w: (x * w[0]).flatten(0, 1).repeat(3, 1).view(3, -1, WIDTH).sum(0),
    "joined": lambda x, w: torch.stack([torch.cat(x.chunk(2, -1)[::-1], -1), w[0].expand_as(x)], 1),
    "shifted": lambda x, w: (x @ w)[:, 1:-1].log_softmax(-1).gather(-1, IDS[:, 2:, None]),
    "picked": lambda x, w: (x @ w)[IDS > 1],
    "picked on one rank": lambda x, w: (x @ w)[(torch.arange(LENGTH) < 4).expand(ROWS, -1)],
    "einsum": lambda x, w: torch.einsum("btd,de,t->ebt", x, w, torch.arange(LENGTH).to(x)),
    "losses": lambda x, w: functional.cross_entropy((x @ w).flatten(0, 1), IDS.flatten(), reduction="none"),
    "in place": edited(lambda y, w: y[..., :2].mul_(3).add_(w[0, :2])),
    "filled": filled,
    "checkpoint of tokens": lambda x, w: checkpoint(lambda x: (x @ w).sin(), x * 2, use_reentrant=False),
    "checkpoint of frozen tokens": lambda x, w: (
        x + checkpoint(lambda x: (x @ w).sin(), x.detach(), use_reentrant=False)
    ),
}
MIXING = {
    "cumsum": lambda x, w: (x @ w).cumsum(1),
    "flip": lambda x, w: (x @ w).flip(0, 1),
    "roll": lambda x, w: (x @ w).roll(1, 1) + x,
    "convolution": lambda x, w: functional.conv1d(x.mT, w[:, :, None].expand(-1, -1, 3), padding=1).mT * x,
    "attention": lambda x, w: (x @ w @ x.mT).softmax(-1) @ x,
    "mean": lambda x, w: x - (x @ w).mean(1, keepdim=True) + x.sum(),
    "mean loss": lambda x, w: functional.cross_entropy((x @ w).flatten(0, 1), IDS.flatten(), ignore_index=1),
    "last token": lambda x, w: (x @ w)[:, -1:] + x[:, 0, None],
    "differences": lambda x, w: x[:, 1:] - (x @ w)[:, :-1],
    "blocks": lambda x, w: functional.pad(x @ w, (0, 0, 0, 1)).view(ROWS, 3, 4, WIDTH).amax(2),
    "branch": lambda x, w: x @ w if x.max() > x[:, :2].max() else x * w[0],
    "first token set": edited(lambda y, w: y.__setitem__((slice(None), 0), w[2])),
    "edited through a view": edited(lambda y, w: y[:, 3].mul_(w[2])),
    "custom function": lambda x, w: Scale.apply(x.sin(), w) + x,
    "custom function after an edit": lambda x, w: Scale.apply(x.clone().mul_(2), w),
    "custom function of a frozen value": with_no_graph_before,
    "reentrant checkpoint": lambda x, w: checkpoint(lambda x, w: (x @ w).cumsum(1), x * 2, w, use_reentrant=True),
    "checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).cumsum(1).sin(), x * 2, use_reentrant=False),
    "nested checkpoints": lambda x, w: checkpoint(MIXING["checkpoint"], x.sin(), w, use_reentrant=False),
    "gradient hook": hooked,
    "hook on a gathered value": hooked_after_gathering,
    "edited through two views": edited(lambda y, w: (y[0][-1].mul_(3), y[1][:2].zero_())),
    "view of an edited value": view_of_edited,
    "gradients of activations": perturbed,
    "numpy dim": lambda x, w: (x @ w).sum(np.int64(2)),
}


def observe(function, group):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(ROWS, LENGTH, WIDTH), (6, 6)])
    result = function(split_tokens(x, 1, group) if group else x * 1, w)
    has_gathered = bool(group and group.gathered)
    result = whole_of(result)
    (result * torch.randn(result.shape, dtype=result.dtype)).sum().backward()
    return (result.detach(), x.grad, w.grad), has_gathered


def new_group():
    group = TokenGroup(Group.of(), lambda about: None, torch.device("cpu"))
    group.layer = "A layer"
    return group


def dropped_tokens():
    torch.manual_seed(0)
    kept = whole_of(functional.dropout(split_tokens(torch.ones(1, 9, 64), 1, new_group()), 0.5))
    return kept[0], torch.rand(1)


@cache
def results(is_hooked):
    def run():
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda saved: saved)
        with hooks if is_hooked else nullcontext():
            found = {name: (observe(f, new_group()), observe(f, None)[0]) for name, f in (LOCAL | MIXING).items()}
        return found | {"dropout": dropped_tokens()}

    return on_connected_ranks(3, run)


@pytest.mark.parametrize("is_hooked", [False, True], ids=["plain", "saved-tensor hooks"])
@pytest.mark.parametrize("name", [*LOCAL, *MIXING])
def test_values_and_gradients_equal_those_of_whole_rows(name, is_hooked):
    for rank in results(is_hooked):
        (got, has_gathered), want = rank[name]
        torch.testing.assert_close(got, want)
        assert has_gathered == (name in MIXING and name != "gradient hook")


def test_ranks_drop_different_features_and_then_draw_alike_again():
    (kept, after), *others = (rank["dropout"] for rank in results(False))
    assert len(kept.unique(dim=0)) == len(kept)
    assert all(torch.equal(theirs, after) for _, theirs in others)
