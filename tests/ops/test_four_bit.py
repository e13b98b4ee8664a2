import random

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from colo_plugin.ops.four_bit import Dequantizer
from colo_plugin.params.four_bit import FourBitFormat
from colo_plugin.params.four_bit_parts import parts_of, quant_state_of
from colo_plugin.tensor.layout import Shard, cut_block, even_spans, whole_block


def own_block(shape, split, index):
    block = list(whole_block(shape))
    if split is not None:
        block[split.dim] = split.spans[index]
    return block


@pytest.mark.parametrize("seed", range(40))
def test_any_ranks_block_is_that_of_the_whole_matrix_bit_for_bit(seed):
    draw = random.Random(seed)
    shape = torch.Size([draw.choice([8, 70, 200]), draw.choice([6, 48, 100, 256, 576])])
    dtype = draw.choice([torch.float32, torch.bfloat16])
    format = FourBitFormat(shape, dtype, draw.choice(["nf4", "fp4"]), draw.choice([64, 128]), draw.random() < 0.7)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    options = dict(blocksize=format.block_size, compress_statistics=format.is_nested, quant_type=format.quant_type)
    codes, state = quantize_4bit(weight, **options)
    want = dequantize_4bit(codes.flatten()[:, None], state)
    parts = parts_of(codes, state, format)
    torch.testing.assert_close(quant_state_of(parts, format).as_dict(True), state.as_dict(True), rtol=0, atol=0)

    dim, tp = draw.randrange(2), draw.randint(1, 5)
    split = Shard(dim, tuple((span,) for span in even_spans(shape[dim], tp)))
    for index in range(tp):
        held = {
            name: cut_block(part, own_block(part.shape, format.part_split(name, split), index)).contiguous()
            for name, part in parts.items()
        }
        block = own_block(shape, split, index)
        got = Dequantizer(format, *block, torch.device("cpu"))(held.__getitem__, dtype)
        torch.testing.assert_close(got, cut_block(want, block), rtol=0, atol=0)
