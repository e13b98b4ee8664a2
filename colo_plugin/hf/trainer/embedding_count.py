"""For 8-bit optimizers, the Trainer counts the embeddings for its log by their addresses, which shards do not give."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from colo_plugin.params.patches import Patches
from colo_plugin.tensor.flat_shard import FlatShard


@contextmanager
def countable_embeddings(model: nn.Module) -> Iterator[None]:
    """The optimizer may be made after the model was sharded, as when a run resumes or follows an evaluation."""
    with Patches() as patches:
        for module in model.modules():
            for weight in module.parameters() if isinstance(module, nn.Embedding) else ():
                if isinstance(weight, FlatShard):
                    patches.set(weight, "data_ptr", partial(id, weight))
        yield
