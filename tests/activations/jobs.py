"""Jobs that the CPU tests and the GPU tests share."""

from contextlib import contextmanager
from unittest import mock

from colo_plugin.activations import tile_plan
from colo_plugin.ops import loss_plan
from tests.training import GLOBAL_BATCH, token_rows

SHORT_RUN = dict(gradient_checkpointing=True, max_steps=2, train_sampling_strategy="sequential")
REENTRANT = dict(gradient_checkpointing_kwargs=dict(use_reentrant=True))
# The second step's rows are longer than any of the first's.
GROWING_ROWS = token_rows(GLOBAL_BATCH, lengths=(5, 12)) + token_rows(GLOBAL_BATCH, lengths=(14, 24))


@contextmanager
def short_tiles(length=9):
    """Any row counts as long, in the ranks that are forked in here."""
    mlp = mock.patch.multiple(tile_plan, SMALLEST_TILE=length, _UNTILED_SHARE=2**63, _TILE_SHARE=2**63)
    with mlp, mock.patch.object(loss_plan, "LONGEST_TILE", length):
        yield
