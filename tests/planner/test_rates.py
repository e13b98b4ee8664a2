"""The planner's rates are the cost model's."""

import runpy
from pathlib import Path

import pytest

from colo_plugin.planner import rates

# By its path, since importing its package would install the virtual GPU.
COSTS = runpy.run_path(str(Path(__file__).parents[1] / "virtual_gpu/costs.py"))


@pytest.mark.parametrize("name", ["H100", "RTX_4090", "RTX_4090_X4"])
def test_the_planner_takes_each_machine_of_the_cost_model_for_what_it_is(name):
    machine = COSTS[name]
    assert rates.gpu_rates(machine.memory, machine.gpus) == rates.Rates(
        machine.name,
        operations=machine.flops,
        float32_operations=machine.fp32_flops,
        memory=machine.memory_bytes,
        near=machine.link_bytes,
        far=machine.network_bytes,
        host=machine.pcie_bytes,
        host_memory=min(machine.host_bytes, machine.cores * machine.core_bytes),
        launch=COSTS["LAUNCH_SECONDS"],
        latency=COSTS["NCCL_LAUNCH_SECONDS"],
    )
    assert COSTS["ATTENTION_SHARE"] == rates.ATTENTION_SHARE
