"""Private names that counting replicas and detecting deadlocks rely on."""

import inspect

import datasets
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.distributed.distributed_c10d import _get_default_store
from transformers import Trainer, TrainingArguments

from colo_plugin.comm.world_calls import _METHODS
from tests.ranks import on_connected_ranks


def test_default_group_has_a_store_counts_its_collectives_and_runs_them_through_its_methods():
    def job():
        _get_default_store().clone().set("key", "value")
        assert _get_default_store().get("key") == b"value"
        before, seen = dist.group.WORLD._get_sequence_number_for_group(), []

        def spy(method):
            return lambda *args, **kwargs: seen.append(method) or method(*args, **kwargs)

        for name in set(_METHODS) & set(vars(dist.ProcessGroup)):
            setattr(dist.ProcessGroup, name, spy(getattr(dist.ProcessGroup, name)))
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0)
        dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
        dist.all_gather_into_tensor(torch.ones(2), torch.ones(1))
        assert len(seen) == 4
        assert dist.group.WORLD._get_sequence_number_for_group() >= before + 4

    on_connected_ranks(2, job)


def test_split_stream_knows_its_shard():
    stream = datasets.Dataset.from_dict({"row": range(4)}).to_iterable_dataset(2)
    assert stream._distributed is None
    split = split_dataset_by_node(stream, 1, 2).map(dict)._distributed
    assert (split.rank, split.world_size) == (1, 2)


def test_trainer_and_its_arguments_have_what_is_overridden():
    for name in ("world_size", "process_index", "should_save", "should_log"):
        assert isinstance(vars(TrainingArguments)[name], property)
    assert "_globalstep_last_logged" in inspect.getsource(Trainer._maybe_log_save_evaluate)
    assert "average_tokens_across_devices" in inspect.getsource(Trainer._get_num_items_in_batch)
    assert "self.log(" in inspect.getsource(Trainer._finalize_training)
    assert "self.set_initial_training_values(" in inspect.getsource(Trainer._inner_training_loop)
