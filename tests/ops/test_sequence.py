"""The collectives along the tokens take any number of rows and any length."""

import itertools
from datetime import timedelta

import torch

from colo_plugin.comm.connections import world_group
from colo_plugin.ops.sequence import own_tokens, start_all_gather, start_reduce_scatter
from colo_plugin.params.pass_state import PassContext
from tests.ranks import on_ranks


def test_shards_are_gathered_and_summed_for_lengths_that_the_ranks_do_not_divide():
    def run():
        torch.distributed.init_process_group("gloo")
        tp = world_group(torch.device("cpu"), timedelta(seconds=60))
        for group, num_rows, length in itertools.product((tp, tp.on_host()), (1, 2), (1, 2, 3, 4, 8, 9, 700)):
            context = PassContext(group, torch.device("cpu"))
            whole = torch.arange(num_rows * length * 5.0).view(num_rows, length, 5)
            shard = whole.tensor_split(3, dim=1)[tp.index]
            assert torch.equal(own_tokens(whole, group), shard)
            assert torch.equal(start_all_gather(shard, length, context)(), whole)
            term = whole * (tp.index + 1)
            assert torch.equal(start_reduce_scatter(term, context)(), shard * 6)
            assert torch.equal(term, whole * (tp.index + 1))

    on_ranks(3, run)
