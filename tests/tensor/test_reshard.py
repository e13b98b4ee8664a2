"""Any layout to any other, against plain slicing of the whole value. Small integers keep every sum exact."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from colo_plugin.comm.group import Group
from colo_plugin.tensor import ColoTensor, Partial, ProcessMesh, Replicate, Shard, reshard, shard_tensor
from colo_plugin.tensor.layout import TensorLayout
from tests.ranks import on_connected_ranks

PLACEMENTS = [Shard(0), Shard(1), Shard(-1), Replicate(), Partial()]


def draw(rng):
    shape = rng.choice([(2, 2), (2, 2), (2, 2), (1, 3), (3, 1), (4,), (3,), (2,), (1,)])
    ranks = torch.tensor(rng.sample(range(4), torch.Size(shape).numel())).view(shape)
    return ranks, [rng.choice(PLACEMENTS) for _ in shape]


def mesh_of(ranks):
    return ProcessMesh(ranks.tolist(), ["x", "y"][: ranks.dim()])


def part_of(value, ranks, placements, term):
    """This rank's part. `term(value, index, count)` says what it holds of a pending sum."""
    if dist.get_rank() not in ranks:
        return value.new_zeros(0)
    coordinate = (ranks == dist.get_rank()).nonzero()[0].tolist()
    for placement, index, count in zip(placements, coordinate, ranks.shape, strict=True):
        if isinstance(placement, Shard):
            value = value.tensor_split(count, placement.dim)[index]
        elif placement == Partial():
            value = term(value, index, count)
    return value


def in_first_term(value, index, count):
    return value * (index == 0)


def spread_over_terms(value, index, count):
    return -2 * value if index else value * (2 * count - 1)


def in_every_term(value, index, count):
    return value


def test_values_and_gradients_survive_any_change_of_mesh_and_placements():
    def job():
        rng = random.Random(0)
        torch.manual_seed(0)
        for _ in range(150):
            shape = [rng.choice([1, 2, 5, 7]) for _ in range(3)]  # uneven, and too short for some ranks
            value, grad = torch.randint(-99, 99, (2, *shape)).to(rng.choice([torch.float32, torch.float64]))
            source, target = draw(rng), draw(rng)
            case = f"{shape}: {source} to {target}"
            made = shard_tensor(value, mesh_of(source[0]), source[1])
            assert torch.equal(made.to_local(), part_of(value, *source, in_first_term)), case
            local = part_of(value, *source, spread_over_terms).clone().requires_grad_()
            moved = reshard(ColoTensor.wrap(local, made.placed), mesh_of(target[0]), target[1])
            assert moved.size_global() == value.shape
            if Partial() not in target[1]:
                assert torch.equal(moved.to_local(), part_of(value, *target, None)), case
            whole = reshard(moved, ProcessMesh([0, 1, 2, 3], ["all"]), [Replicate()]).to_local()
            assert torch.equal(whole, value), case
            whole.backward(grad)
            assert torch.equal(local.grad, part_of(grad, *source, in_every_term)), case

    on_connected_ranks(4, job)


def test_equal_placements_move_shard_to_shard_and_the_whole_value_gets_its_gradient():
    def job():
        value = torch.arange(15.0).view(5, 3)
        start = shard_tensor(value, ProcessMesh([0, 1], ["x"]), [Shard(0)])
        with mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange) as exchange:
            reshard(start, ProcessMesh([3, 2], ["x"]), [Shard(0)])
        shards = shard_tensor(value.requires_grad_(), ProcessMesh([[0, 1], [2, 3]], ["x", "y"]), [Shard(0), Shard(1)])
        (shards * shards).to_local().sum().backward()
        assert torch.equal(value.grad, 2 * value)
        return [(tensor.numel(), peer) for call in exchange.call_args_list for tensor, peer in call.args[1]]

    assert on_connected_ranks(4, job) == [[(9, 3)], [(6, 2)], [], []]


def test_impossible_meshes_and_placements_are_refused():
    one = ProcessMesh([0], ["x"])
    for phrase, attempt in {
        "distinct ranks": lambda: ProcessMesh([0, 0], ["x"]),
        "as many names": lambda: ProcessMesh([[0, 1]], ["x"]),
        "one placement an axis": lambda: TensorLayout((2,), one, (Shard(0), Shard(0))),
        "lacks": lambda: shard_tensor(torch.ones(2), one, [Shard(1)]),
        "launched": lambda: reshard(shard_tensor(torch.ones(2), one, [Shard(0)]), ProcessMesh([1], ["x"]), [Shard(0)]),
    }.items():
        with pytest.raises(ValueError, match=phrase):
            attempt()
