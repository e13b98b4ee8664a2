"""Which stand-in takes the place of each of the plugin's wrappers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from torch import nn

from colo_plugin.compiled import stand_ins
from colo_plugin.compiled.collectives import Collectives, Tokens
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
        self.dropouts: dict[nn.Module, stand_ins.ShardDropout] = {}
        self.drawing = {region.module for region in split.regions if _draws_on_shards(region)}
        self.collectives = Collectives(context)
        self.tokens = Tokens(sequences)
        gathered = list(split.linears)
        for region in split.regions:
            self._add_region(region, region.module in sequences.mixers and region.module in sequences.fusable)
            if isinstance(region, LinearRegion) and region.mode != Mode.GATHERED:
                gathered = [linear for linear in gathered if linear not in (*region.columns, region.row)]
        for linear in gathered:
            stand_in = stand_ins.Gathered(self.collectives, linear)
            self.wrappers[linear.projection.module].append(partial(stand_ins.Gathered.run, stand_in))
        for row in (linear.projection.module for linear in split.linears if linear.projection.is_row):
            for module in row.modules():
                if isinstance(module, nn.Dropout):
                    self.dropouts[module] = stand_ins.ShardDropout(module, context, lambda: True)
        self._add_sequences(sequences)

    def _add_region(self, region: Region, takes_shards: bool) -> None:
        wrappers = self.wrappers
        if region.mode == Mode.GATHERED:
            wrappers[region.module].append(stand_ins.unchanged)
        elif not isinstance(region, LinearRegion):
            wrappers[region.module].append(partial(stand_ins.local_experts, self.collectives))
        else:
            block = stand_ins.LocalBlock(region, self.collectives, self.tokens if takes_shards else None)
            wrappers[region.module].append(partial(stand_ins.LocalBlock.run, block))
            enter = stand_ins.unchanged if block.enters_inputs else partial(stand_ins.local_column, self.collectives)
            for column in region.columns:
                wrappers[column.projection.module].append(enter)
            row = region.row.projection.module
            if row in self.linears:
                wrappers[row].append(partial(stand_ins.LocalBlock.run_plain_row, block, self.linears[row]))
            else:
                wrappers[row].append(partial(stand_ins.LocalBlock.run_row, block))

    def _add_sequences(self, sequences: SequenceParallel) -> None:
        for block in sequences.mixers:
            gathers_itself = block in sequences.fusable
            wrapper = stand_ins.unchanged if gathers_itself else partial(Tokens.run_on_whole, self.tokens)
            self.wrappers[block].append(wrapper)
        for module in sequences.dropouts:
            self.dropouts[module] = stand_ins.ShardDropout(module, sequences.context, sequences.is_splitting)
            self.wrappers[module].append(stand_ins.unchanged)


def _draws_on_shards(region: Region) -> bool:
    """Whether it may have dropout between its columns and its row, which only its own code could tell."""
    if not isinstance(region, LinearRegion) or region.mode == Mode.GATHERED:
        return False
    adapters = {module for linear in (*region.columns, region.row) for module in linear.projection.module.modules()}
    own = (pair for module in region.module.modules() if module not in adapters for pair in vars(module).items())
    return any(isinstance(value, float) and value > 0 and (name == "p" or "drop" in name) for name, value in own)
