import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from colo_plugin.tensor import (
    ColoTensor,
    ColoTensorSpec,
    Partial,
    ProcessGroup,
    ProcessMesh,
    Replicate,
    Shard,
    distspec,
    reshard,
    shard_tensor,
)
from tests.ranks import on_connected_ranks

VALUE = torch.tensor([[3.0, -1, 4, 1], [-5, 9, 2, -6], [5, 3, -5, 8], [9, -7, 9, 3]])


def whole(tensor):
    return reshard(tensor, tensor.placed.mesh, [Replicate()] * len(tensor.placed.placements)).to_local()


def test_without_a_process_group_it_is_one_rank_and_replicas_stay_colo_tensors():
    t = ColoTensor.from_torch_tensor(VALUE.clone(), ColoTensorSpec(ProcessGroup()))
    for got, want in zip(
        [t[1], t + t, t.abs(), *t.split(2)], [VALUE[1], 2 * VALUE, VALUE.abs(), *VALUE.split(2)], strict=True
    ):
        assert isinstance(got, ColoTensor) and torch.equal(got.to_local(), want) and got.size_global() == want.shape
    t.set_dist_spec(distspec.shard([0], [1]))
    assert t.sum().item() == VALUE.sum().item()


def test_a_process_group_has_tp_innermost_and_equal_arguments_give_equal_groups():
    group = ProcessGroup(rank=1, ranks=[4, 2, 0, 5, 3, 1], tp_degree=3)
    assert (group.dp_world_size(), group.tp_world_size(), group.dp_local_rank(), group.tp_local_rank()) == (2, 3, 1, 2)
    assert len({group, ProcessGroup(1, [4, 2, 0, 5, 3, 1], dp_degree=2), ProcessGroup(1, range(6), tp_degree=3)}) == 2
    for degrees in [dict(tp_degree=4), dict(dp_degree=4), dict(tp_degree=2, dp_degree=2), dict(tp_degree=0)]:
        with pytest.raises(ValueError, match="must equal the number of ranks"):
            ProcessGroup(0, range(6), **degrees)


def test_unequal_shards_know_the_whole_and_change_layout_within_their_own_replica():
    def job():
        group = ProcessGroup(tp_degree=2)
        value, index = VALUE + 100 * group.dp_local_rank(), group.tp_local_rank()
        mine = value.split([1, 3])[index].clone().requires_grad_()
        t = ColoTensor(mine, ColoTensorSpec(group, distspec.shard([0], [2])))
        assert (t.shape, t.size_global(), t.size_global(0)) == (mine.shape, (4, 4), 4)
        assert torch.equal(t.view_global(2, 8).to_local(), value.view(2, 8))
        columns = t.redistribute(distspec.shard([-1], [2]))
        (columns * columns).to_local().sum().backward()
        assert torch.equal(mine.grad, 2 * mine)
        t = t.detach()
        for spec, want in [(distspec.shard([1], [2]), value.chunk(2, 1)[index]), (distspec.replicate(), value)]:
            t.set_dist_spec(spec)
            assert torch.equal(t.to_local(), want)

        rank, everyone = dist.get_rank(), ProcessGroup(tp_degree=4)
        tile = VALUE.split([3, 1])[rank // 2].split([1, 3], 1)[rank % 2]
        assert torch.equal(whole(ColoTensor(tile, ColoTensorSpec(everyone, distspec.shard([0, 1], [2, 2])))), VALUE)
        with pytest.raises(ValueError, match="do not fit together"):
            ColoTensor(tile, ColoTensorSpec(everyone, distspec.shard([0], [4])))
        with pytest.raises(ValueError, match="multiply to the tp size"):
            t.redistribute(distspec.shard([0], [4]))

    on_connected_ranks(4, job)


def saved_and_loaded(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(t):
    t[0] = 7.0
    return t


ELEMENTWISE = [
    lambda t: t + t,
    lambda t: 1 - t * 2,
    lambda t: t.abs().sqrt(),
    lambda t: t.clamp_(min=0),
    lambda t: torch.where(t > 0, t, 0.0),
    lambda t: t.double(),
    lambda t: F.gelu(t),
    copy.deepcopy,
]
OTHERS = [
    lambda t: t.sum(),
    lambda t: t.mean(0),
    lambda t: t.max(),
    lambda t: t.norm(),
    lambda t: t.softmax(0),
    lambda t: t.cumsum(1),
    lambda t: t @ t,
    lambda t: t.T,
    lambda t: t[0],
    lambda t: t.view(-1),
    lambda t: t.tolist(),
    lambda t: t.numpy(),
    lambda t: list(t)[-1],
    lambda t: t.data.sum(),
    lambda t: t.detach().clone().sum(),
    lambda t: torch.cat([t, t]),
    lambda t: torch.where(t > 0)[0],
    lambda t: F.linear(VALUE, t),
    lambda t: F.embedding(torch.tensor([0]), t),
    lambda t: t + VALUE[0],
    lambda t: t + VALUE[:, :1],
    lambda t: t + t.placed_otherwise if hasattr(t, "placed") else t + t,
    lambda t: torch.zeros(4, 4).copy_(t),
    lambda t: torch.zeros(()).add(t),
    lambda t: torch.equal(t, t.abs()),
    lambda t: torch.nn.Parameter(t).sum(),
    lambda t: torch.as_tensor(t).sum(),
    lambda t: copy.copy(t).sum(),
    lambda t: saved_and_loaded(t).sum(),
    assigned,
]


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Partial()], ids=repr)
def test_a_shard_never_passes_for_the_whole(placement):
    def job():
        mesh, wrong = ProcessMesh([0, 1], ["tp"]), []
        for operation in ELEMENTWISE + OTHERS:
            t, line = shard_tensor(VALUE, mesh, [placement]), operation.__code__.co_firstlineno
            t.placed_otherwise = shard_tensor(VALUE, mesh, [Shard(int(placement == Shard(0)))])
            try:
                got = operation(t)
            except RuntimeError as error:
                assert "to_local()" in str(error) and "redistribute(" in str(error), line
                assert operation in OTHERS or placement == Partial(), line
                continue
            got, want = whole(got) if isinstance(got, ColoTensor) else torch.as_tensor(got), operation(VALUE.clone())
            if got.shape != torch.as_tensor(want).shape or not torch.allclose(got, torch.as_tensor(want)):
                wrong.append(line)
        return wrong

    assert on_connected_ranks(2, job) == [[], []]


def test_the_gradient_of_a_shard_is_a_shard_too():
    def job():
        t = shard_tensor(VALUE, ProcessMesh([0, 1], ["tp"]), [Shard(0)]).requires_grad_()
        t.redistribute(distspec.replicate()).square().sum().backward()
        assert torch.equal(whole(t.grad), 2 * VALUE)
        with pytest.raises(RuntimeError, match="to_local"):
            t.grad.norm()
        t.set_dist_spec(distspec.shard([1], [2]))
        assert torch.equal(t.grad.to_local(), 2 * VALUE.chunk(2, 1)[dist.get_rank()])

    on_connected_ranks(2, job)


def test_a_replica_used_on_shards_gets_the_whole_gradient_or_is_refused():
    def job():
        t, scale = shard_tensor(VALUE, ProcessMesh([0, 1], ["tp"]), [Shard(0)]), torch.ones(4, requires_grad=True)
        try:
            (t * scale).redistribute(distspec.replicate()).sum().backward()
        except RuntimeError as error:
            assert "to_local()" in str(error)
        else:
            assert scale.grad.tolist() == VALUE.sum(0).tolist()

    on_connected_ranks(2, job)
