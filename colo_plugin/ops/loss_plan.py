"""How much memory the loss may take. The engine and the planner both read it."""

from __future__ import annotations

from dataclasses import dataclass

SMALLEST_BLOCK = 2048  # narrower matmuls waste a GPU
LONGEST_TILE = 2**14  # rows; with more, even the narrowest block would grow with them
_BLOCK_ELEMENTS = 2**22
_KEPT_ELEMENTS = 2**26


@dataclass(frozen=True)
class LossPlan:
    """Counts are of logits."""

    block_elements: int
    kept_elements: int  # by all the losses that await their backward. Backward computes the rest again.
    is_compiled: bool

    def height(self, num_rows: int) -> int:
        """Of a tile of the rows."""
        num_tiles = -(-num_rows // LONGEST_TILE)
        return -(-num_rows // num_tiles) if num_tiles else 1

    def width(self, num_rows: int) -> int:
        """Of a block of the vocabulary. Tensor cores want it aligned."""
        return max(self.block_elements // self.height(num_rows) // 256 * 256, SMALLEST_BLOCK)

    def num_kept(self, num_logits: int) -> int:
        """At most: whole blocks are kept."""
        return min(num_logits, self.kept_elements)

    def working_bytes(self, num_rows: int, vocabulary: int, itemsize: int) -> int:
        """For one block, beside the logits that are kept."""
        block = self.height(num_rows) * min(self.width(num_rows), vocabulary)
        return block * (2 * itemsize if self.is_compiled else itemsize + 12)


def plan_loss(gpu_memory: int | None, offloads: bool, is_compiled: bool) -> LossPlan:
    """A CPU is quickest on blocks that stay in its cache, and a GPU on few kernels."""
    memory = gpu_memory or 0
    block_elements = max(memory // (512 if is_compiled and not offloads else 2048), _BLOCK_ELEMENTS)
    kept_elements = max(memory // 128, _KEPT_ELEMENTS)
    # Under offloading, the room is better spent on weights.
    return LossPlan(block_elements, kept_elements // 8 if offloads else kept_elements, is_compiled)


SMALLEST_PLAN = plan_loss(None, offloads=True, is_compiled=False)
