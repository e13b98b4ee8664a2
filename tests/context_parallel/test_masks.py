"""Attention in tiles, under a mask that is never dense, against transformers' own under the dense mask."""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaAttention, eager_attention_forward

from colo_plugin.context_parallel import mask as masks
from colo_plugin.context_parallel import tiles
from colo_plugin.context_parallel.heads import deal_heads
from colo_plugin.context_parallel.mask import LazyMask
from colo_plugin.context_parallel.tiles import Pattern, plan_tiles
from colo_plugin.hf.models import attention
from tests.ranks import on_ranks

LENGTH = 45
KERNELS = {"sdpa": sdpa_attention_forward, "eager": eager_attention_forward}
CREATORS = {
    "causal": masking_utils.create_causal_mask,
    "window": masking_utils.create_sliding_window_causal_mask,
    "chunks": masking_utils.create_chunked_causal_mask,
    "both ways": masking_utils.create_bidirectional_mask,
    "window both ways": masking_utils.create_bidirectional_sliding_window_mask,
    "prefix": partial(masking_utils.create_causal_mask, or_mask_function=lambda b, h, q, k: k % 7 == 0),
}


def draw_rows(kind, draw):
    """The padding and the positions."""
    if kind == "packed":
        starts = [[0, *sorted(draw.sample(range(1, LENGTH), 3)), LENGTH] for _ in range(2)]
        return None, torch.stack([torch.cat([torch.arange(n) for n in np.diff(row)]) for row in starts])
    padding = torch.ones(2, LENGTH, dtype=torch.long)
    for row in padding:
        count = draw.randrange(1, 20)
        start = {"right": LENGTH - count, "left": 0, "gap": 12}[kind]
        row[start : start + count] = 0
    return padding, None


def compare(implementation, creator, kind):
    config = LlamaConfig(hidden_size=16, num_attention_heads=4, num_key_value_heads=2, head_dim=4)
    config.update(dict(sliding_window=9, attention_chunk_size=10, _attn_implementation=implementation))
    module = LlamaAttention(config, 0)
    padding, positions = draw_rows(kind, random.Random(f"{creator} {kind}"))
    create = partial(CREATORS[creator], config, torch.empty(2, LENGTH, 16), padding)
    create = create if "both ways" in creator else partial(create, None, positions)
    lazy = attention._call_model(create)
    if isinstance(lazy, LazyMask):
        lazy.source = lambda: pytest.fail("the dense mask was made")
    else:
        assert kind == "packed" and "both ways" in creator, "only there is no mask needed"
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, LENGTH, 4, requires_grad=True) for heads in (4, 2, 2)]
    found = []
    for run, mask in [(partial(attention._attend, KERNELS[implementation]), lazy), (KERNELS[implementation], create())]:
        output, _ = run(module, *inputs, mask, scaling=0.5, is_causal="both ways" not in creator)
        found.append((output.detach(), torch.autograd.grad(output.square().sum(), inputs)))
    return found


CASES = [(i, c, kind) for i in KERNELS for c in CREATORS for kind in ("right", "left", "gap", "packed")]


@cache
def results():
    def run():
        attention.LARGEST_DENSE_MASK = 0
        tiles.SHORTEST_UNMASKED = 4
        masks._HEIGHTS["cpu"] = 8
        return {case: compare(*case) for case in CASES}

    return on_ranks(1, run)[0]


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_tiles_give_the_output_and_gradients_of_the_dense_mask(case):
    torch.testing.assert_close(*results()[case], rtol=1e-4, atol=1e-4)


def test_long_documents_need_no_mask_and_short_ones_share_small_ones():
    lengths = [500_000, *[10] * 300, 400_000]
    first = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    found = plan_tiles(first, np.arange(len(first)), len(first), height=2048, needs_masks=False)
    assert [tile.pattern for tile in found] == [Pattern.CAUSAL, Pattern.MASKED, Pattern.MASKED, Pattern.CAUSAL]
    assert all(tile.keys.stop - tile.keys.start < 2048 + 10 for tile in found[1:3])


def test_a_document_after_padding_needs_no_mask():
    is_token = np.arange(1000) >= 3
    first, last, has_gaps = masks._without_padding(np.zeros(1000, int), np.arange(1000), is_token)
    assert [tile.pattern for tile in plan_tiles(first, last, 1000, 256, has_gaps)] == [Pattern.MASKED, Pattern.CAUSAL]


def test_a_detached_mask_keeps_its_rule():
    mask = LazyMask((1, 1, 4, 4), torch.bool, "cpu", lambda: pytest.fail("the dense mask was made"))
    mask.rule = object()
    assert mask.detach().rule is mask.rule


@pytest.mark.parametrize(("num_heads", "num_kv_heads", "num_ranks"), [(9, 3, 2), (32, 8, 16), (2, 1, 3), (28, 4, 8)])
def test_heads_are_dealt_evenly_each_with_its_own_kv_head(num_heads, num_kv_heads, num_ranks):
    dealt = deal_heads(num_heads, num_kv_heads, num_ranks)
    assert [head for heads in dealt for head in heads.queries] == list(range(num_heads))
    assert max(len(heads.queries) for heads in dealt) == -(-num_heads // num_ranks)
    for heads in filter(lambda heads: heads.queries, dealt):
        grouped = [index * len(heads.kv) // len(heads.queries) for index in range(len(heads.queries))]
        read = [heads.kv[index] for index in heads.kv_of_each_query or grouped]
        assert read == [head * num_kv_heads // num_heads for head in heads.queries]
