import pytest
import torch
import torch.distributed as dist

from colo_plugin.tensor import ShardedTensor
from tests.ranks import on_connected_ranks


@pytest.mark.parametrize("num_ranks", [1, 3])
def test_shards_are_equal_and_padded_free_the_rest_and_gather_to_the_whole(num_ranks):
    def job():
        rank = dist.get_rank() if num_ranks > 1 else 0
        for shape, dtype in [((2, 5), torch.float32), ((3, 3), torch.bfloat16), ((1,), torch.int64), ((), torch.half)]:
            value = torch.arange(1, torch.Size(shape).numel() + 1).view(shape).to(dtype)
            padded = torch.cat([value.flatten(), value.new_zeros(-value.numel() % num_ranks)])
            tensor = ShardedTensor(value.clone())
            for _ in range(2):
                tensor.shard()
                assert tensor.is_sharded and torch.equal(tensor.payload, padded.chunk(num_ranks)[rank])
            assert tensor.payload.untyped_storage().nbytes() == padded.nbytes // num_ranks
            address, tensor.payload = tensor.payload.data_ptr(), 2 * tensor.payload
            assert tensor.payload.data_ptr() == address
            for _ in range(2):
                tensor.gather()
                assert not tensor.is_sharded and tensor.dtype == dtype and torch.equal(tensor.payload, 2 * value)
            with pytest.raises(ValueError, match="shape"):
                tensor.payload = torch.zeros(11)

    on_connected_ranks(num_ranks, job)


def test_only_the_ranks_of_the_given_group_take_part():
    def job():
        group = dist.new_group([0, 2])
        if dist.get_rank() == 1:
            return None
        tensor = ShardedTensor(torch.arange(6).view(2, 3).T, group)
        tensor.shard()
        mine = tensor.payload.tolist()
        tensor.gather()
        return mine, tensor.payload.tolist()

    whole = [[0, 3], [1, 4], [2, 5]]
    assert on_connected_ranks(3, job) == [([0, 3, 1], whole), None, ([4, 2, 5], whole)]
