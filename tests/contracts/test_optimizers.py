"""What stepping on stand-ins takes for granted about bitsandbytes and torch's dispatcher."""

import bitsandbytes as bnb
import torch
from torch import nn

from colo_plugin.checkpoint.extent import Extent
from colo_plugin.checkpoint.optimizer_state import _BNB_WRAPPER
from colo_plugin.engine.bnb_optimizers import BLOCK_SIZE, _decode, derives_from_bnb, overrides_of, overriding
from colo_plugin.engine.elementwise import OnlyElementwise
from colo_plugin.engine.optimizer_calls import standing_in


def test_bitsandbytes_follows_the_overrides_that_a_stand_in_is_given(monkeypatch):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    optimizer = bnb.optim.Adam8bit(layers.parameters())
    optimizer.mng.register_module_override(layers[0], "weight", {"optim_bits": 32})
    optimizer.mng.override_config(layers[1].weight, "optim_bits", 32)
    optimizer.mng.index2config[0, 2] = {"optim_bits": 32}
    stand_ins = {each: torch.ones(64, 64) for each in layers.parameters()}
    for stand_in in stand_ins.values():
        stand_in.grad = torch.ones(64, 64)
    overrides = overrides_of(optimizer)
    with standing_in(optimizer, stand_ins, optimizer.state), overriding(optimizer, overrides, stand_ins):
        optimizer.step()
    assert derives_from_bnb(optimizer)
    assert [optimizer.state[each]["state1"].itemsize for each in stand_ins.values()] == [4, 4, 4, 1]


def test_8_bit_state_is_codes_and_a_scale_for_each_block():
    weight = torch.zeros(5000)
    weight.grad = torch.linspace(1, 50, 5000)
    optimizer = bnb.optim.Adam8bit([weight], betas=(0.5, 0.5))
    optimizer.step()
    state = optimizer.state_dict()["state"][0][_BNB_WRAPPER]
    assert len(state["absmax1"]) == -(-5000 // BLOCK_SIZE)
    assert {"optim_bits", "min_8bit_size"} <= vars(optimizer.args).keys()
    assert state["qmap2"] is optimizer.name2qmap["udynamic"]
    torch.testing.assert_close(_decode(state, "1", Extent((), 0, 5000))[0], weight.grad / 2, rtol=0.03, atol=0)


def test_a_dispatch_mode_sees_an_optimizers_fused_and_foreach_kernels():
    for options, name in [(dict(fused=True), "_fused_adamw"), (dict(foreach=True), "addcdiv")]:
        weight = torch.ones(3)
        weight.grad = torch.ones(3)
        optimizer = torch.optim.AdamW([weight], **options)
        with OnlyElementwise(optimizer) as recorder:
            optimizer.step()
        assert name in [operation[0] for operation in recorder.operations]
