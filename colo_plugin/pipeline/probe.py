"""Finds out, on a few tokens, what a model needs before its first layer and whether it can be cut at all."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from colo_plugin.ops.embedding import reader_of
from colo_plugin.ops.tuning import tune_linears
from colo_plugin.params.adoption import adopt
from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Failure, Prober
from colo_plugin.params.spec import ParamSpec
from colo_plugin.pipeline.stage import Unwind


def read_before_layers(specs: Mapping[str, ParamSpec], prober: Prober) -> frozenset[str]:
    """The names of those parameters, and of the buffers that change there.

    Every weight is taken to be on another stage, so none is read.
    """
    structure, context = prober.structure, prober.context
    names: set[str] = set()

    def stop(*_: Any) -> None:
        raise Unwind

    with Patches() as patches:
        adopt(structure, specs, context, lambda spec: None, reader_of, patches)
        tune_linears(structure, patches)
        patches.on_undo(structure.layers[0].register_forward_pre_hook(stop).remove)
        for is_training in (True, False):
            with (
                # A script's hook may read a weight too, as one that adds a learned prompt does.
                prober.sample(is_training, is_placed=False, is_seen=not is_training) as inputs,
                context.using(is_forward=True, on_absent=names.add),
                torch.no_grad(),
                suppress(Unwind, Exception),  # the probe of the whole pipeline then reports it
            ):
                before = {name: buffer.clone() for name, buffer in structure.root.named_buffers()}
                try:
                    structure.root(**inputs)
                finally:
                    after = structure.root.named_buffers()
                    names.update(name for name, buffer in after if name not in before or not buffer.equal(before[name]))
    return frozenset(names)


def cut_problems(prober: Prober) -> list[str]:
    """Every rank calls it, once the stages are in place."""
    for is_training in (True, False):
        output = prober.run(is_training=is_training)
        if isinstance(output, Failure):
            if is_training and not output.is_refusal:  # in training, a model may insist on labels or longer rows
                continue
            cause = output.reason
        elif output.isnan().any():
            cause = "Its output depends on layers of several stages at once."
        else:
            continue
        return [f"This model cannot be cut into pipeline stages. {cause} Use tp_degree or zero_stage=3 instead."]
    return []
