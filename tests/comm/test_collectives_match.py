"""NCCL has no tags and no size check: every rank of a group must issue the same operations in the same order."""

from collections import defaultdict

import pytest
import torch.distributed as dist

from colo_plugin.comm.group import Group
from tests.ranks import on_ranks
from tests.training import DECODER, Job, token_rows

COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "all_gather_single",
    "reduce_scatter_single",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
)


def record(job, folder, num_ranks, plugin):
    """Train with the collectives that NCCL would get, and list them by group and, for transfers, by direction."""
    log = defaultdict(list)

    def name_of(group):
        return (group or dist.group.WORLD).group_name, tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

    def spy(name, original):
        def call(*args, **kwargs):
            group = kwargs.get("group") or next((x for x in args if isinstance(x, dist.ProcessGroup)), None)
            log[name_of(group)].append((name, args[0].numel(), args[0].dtype))
            return original(*args, **kwargs)

        return call

    def spy_on_batch(operations, original=dist.batch_isend_irecv):
        for operation in operations:
            ends = (dist.get_rank(), operation.peer)[:: 1 if operation.op is dist.isend else -1]
            log[f"{operation.group.group_name} {ends}", ends].append((operation.tensor.numel(), operation.tensor.dtype))
        return original(operations)

    for name in COLLECTIVES:
        if hasattr(dist, name):
            setattr(dist, name, spy(name, getattr(dist, name)))
    dist.batch_isend_irecv = spy_on_batch
    Group.open_window = lambda *_: None
    trainer = job.make_trainer(folder, num_ranks, plugin)
    trainer.train()
    trainer.predict(token_rows(5, lengths=(6, 7)))
    return dict(log)


@pytest.mark.parametrize(
    "plugin",
    [
        dict(tp_degree=2, zero_stage=3),
        dict(tp_degree=2, pp_degree=2),
        dict(pp_degree=2, zero_stage=2),
        dict(tp_degree=2, sequence_parallel=True, zero_stage=1, placement="cpu"),
    ],
    ids=["tp-zero3", "tp-pp", "pp-zero2", "sequence-zero1-offloaded"],
)
def test_all_ranks_of_a_group_issue_the_same_collectives(tmp_path, plugin):
    config = DECODER | dict(num_hidden_layers=2, num_attention_heads=6, num_key_value_heads=3, tie_word_embeddings=True)
    job = Job(config=config, args=dict(max_steps=2, save_strategy="steps", save_steps=2))
    logs = on_ranks(4, record, job, tmp_path, 4, plugin)
    for log in logs:
        assert sum(map(len, log.values())) > 50
        for (name, ranks), operations in log.items():
            assert all(logs[rank][name, ranks] == operations for rank in ranks), name
