"""Which stand-in takes the place of each of the plugin's wrappers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from torch import nn

from colo_plugin.compiled import stand_ins
from colo_plugin.ops.linear import LocalLinear
from colo_plugin.params.pass_state import PassContext
from colo_plugin.params.slots import Wrapper
from colo_plugin.tensor_parallel.region import LinearRegion, Mode, Region, SplitLayers
from colo_plugin.tensor_parallel.sequence import SequenceParallel


class Substitutes:
    """A model's stand-ins. `wrappers` has one for each wrapper that tensor parallelism added, innermost first."""

    def __init__(
        self,
        linears: Mapping[nn.Module, LocalLinear],
        split: SplitLayers,
        sequences: SequenceParallel,
        context: PassContext,
    ) -> None:
        self.linears = {module: stand_ins.Linear(each) for module, each in linears.items() if each.param.storage}
        self.regions = {region.module: region for region in split.regions}
        self.wrappers: defaultdict[nn.Module, list[Wrapper]] = defaultdict(list)
        self.collectives = stand_ins.Collectives(context)
        rows = [linear.projection.module for linear in split.linears if linear.projection.is_row]
        on_shards = [module for row in rows for module in row.modules() if isinstance(module, nn.Dropout)]
        self.dropouts: dict[nn.Module, stand_ins.ShardDropout] = {
            module: stand_ins.ShardDropout(module, context) for module in on_shards
        }
        self.drawing = {region.module for region in split.regions if _draws_on_shards(region)}
        gathered = list(split.linears)
        for region in split.regions:
            self._add_region(region)
            if isinstance(region, LinearRegion) and region.mode != Mode.GATHERED:
                gathered = [linear for linear in gathered if linear not in (*region.columns, region.row)]
        for linear in gathered:
            stand_in = stand_ins.Gathered(self.collectives, linear)
            self.wrappers[linear.projection.module].append(partial(stand_ins.Gathered.run, stand_in))

    def _add_region(self, region: Region) -> None:
        collectives = self.collectives
        if region.mode == Mode.GATHERED:
            self.wrappers[region.module].append(stand_ins.unchanged)
        elif not isinstance(region, LinearRegion):
            self.wrappers[region.module].append(partial(stand_ins.local_experts, collectives))
        else:
            enters_inputs = region.mode == Mode.FROM_INPUTS
            block = stand_ins.LocalBlock(collectives, region.positional, region.heads, enters_inputs)
            self.wrappers[region.module].append(partial(stand_ins.LocalBlock.run, block))
            for column in region.columns:
                wrapper = stand_ins.unchanged if enters_inputs else partial(stand_ins.local_column, collectives)
                self.wrappers[column.projection.module].append(wrapper)
            row = region.row.projection.module
            if row in self.linears:
                self.wrappers[row].append(partial(stand_ins.plain_row, collectives, self.linears[row]))
            else:
                self.wrappers[row].append(partial(stand_ins.local_row, collectives))


def _draws_on_shards(region: Region) -> bool:
    """Whether it may have dropout between its columns and its row, which only its own code could tell."""
    if not isinstance(region, LinearRegion) or region.mode == Mode.GATHERED:
        return False
    adapters = {module for linear in (*region.columns, region.row) for module in linear.projection.module.modules()}
    own = (pair for module in region.module.modules() if module not in adapters for pair in vars(module).items())
    return any(isinstance(value, float) and value > 0 and (name == "p" or "drop" in name) for name, value in own)
