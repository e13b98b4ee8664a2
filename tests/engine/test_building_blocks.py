"""The public building blocks are what training runs on."""

from collections import Counter

import pytest

from colo_plugin.pipeline import P2P
from colo_plugin.tensor import ShardedTensor
from tests.ranks import on_ranks
from tests.training import Job

P2P_CALLS = [
    "send_forward", "recv_forward", "send_backward", "recv_backward",
    "send_forward_recv_backward", "send_backward_recv_forward",
]  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "names", "plugin"),
    [(P2P, P2P_CALLS, dict(pp_degree=2, schedule="1f1b")), (ShardedTensor, ["shard", "gather"], dict(zero_stage=3))],
    ids=["P2P", "ShardedTensor"],
)
def test_a_training_step_calls_them(kind, names, plugin, tmp_path):
    def run():
        trainer = Job().make_trainer(tmp_path, 2, plugin)
        trainer.accelerator.prepare(trainer.model)
        calls = Counter()

        def counting(name, method):
            return lambda *args, **kwargs: calls.update([name]) or method(*args, **kwargs)

        for name in names:
            setattr(kind, name, counting(name, getattr(kind, name)))
        trainer.train()
        return calls

    assert sum(on_ranks(2, run), Counter()).keys() == set(names)
