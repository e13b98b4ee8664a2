"""Lets a float32 model whose weights all arrive in bfloat16 run as one loaded in bfloat16 does, as under FSDP2."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from colo_plugin.ops.fused.install import Fusions
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.structure import ModelStructure
from colo_plugin.plan import Plan


def narrow_activations(structure: ModelStructure, plan: Plan, params: Sequence[ManagedParam], fusions: Fusions) -> None:
    """Lookups and fused norms then give bfloat16, where autocast would cast float32 for every product.

    Any other weight would meet activations of a dtype that its code has not seen, and float16 might overflow.
    """
    if not fusions.norms:
        return
    scales_or_biases = {*fusions.norms, *structure.linears}
    for _, module, name in structure.uses:
        spec = plan.specs[name]
        is_cast = spec.dtypes.stored == torch.float32 and spec.dtypes.gathered == torch.bfloat16
        if not (is_cast or (len(spec.shape) == 1 and module in scales_or_biases)):
            return
    fusions.narrow_norms(torch.bfloat16)
    for param in params:
        param.stays_narrow = True
